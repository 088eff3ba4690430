package cluster

import (
	"maps"
	"net"
	"slices"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http1"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/codec/http3"
	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/message"
)

// httpOptionsKey is where typed_extension_protocol_options holds them.
const httpOptionsKey = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"

// httpOptions say how a cluster speaks HTTP.
type httpOptions struct {
	protocol pool.Protocol
	// followClient uses the client's protocol instead.
	followClient bool
	// http3 is true if that is among the protocols.
	http3             bool
	codec             codec.Options
	maxStreamDuration time.Duration
	names             autoNames
	// typed is true if they come from typed_extension_protocol_options.
	typed bool
	// filters is nil if there are none.
	filters message.Handler
	// hashPolicies are for the balancer.
	hashPolicies hashpolicy.Policies
}

func (o *httpOptions) protocolFor(req *message.Request) pool.Protocol {
	if o.http3 && req.Info.Protocol == message.HTTP3 {
		return pool.HTTP3
	}
	// The proxy's own requests have no client, and gRPC needs HTTP/2.
	if o.followClient && (req.Info.Protocol >= message.HTTP2 || req.Info.Protocol == 0 && req.IsGRPC()) {
		return pool.HTTP2
	}
	return o.protocol
}

func (o *httpOptions) newClient(conn net.Conn, useHTTP2 bool, owner codec.ConnOwner) codec.ClientConn {
	if http3.Of(conn) != nil {
		return http3.NewClient(conn, &o.codec, owner)
	}
	if useHTTP2 {
		return http2.NewClient(conn, &o.codec, owner)
	}
	return http1.NewClient(conn, &o.codec, owner)
}

func (o *httpOptions) streamsPerConn() int {
	streams := int(o.codec.HTTP2.MaxConcurrentStreams)
	if o.protocol == pool.HTTP3 {
		streams = int(o.codec.HTTP3.QUIC.MaxStreams)
	}
	if o.codec.MaxRequests > 0 {
		return min(streams, o.codec.MaxRequests)
	}
	return streams
}

// sharedOptions are what HttpProtocolOptions took over from Cluster under the same names.
type sharedOptions interface {
	GetCommonHttpProtocolOptions() *corev3.HttpProtocolOptions
	GetUpstreamHttpProtocolOptions() *corev3.UpstreamHttpProtocolOptions
}

// versionOptions is any of the messages that hold the options of both HTTP versions.
type versionOptions interface {
	GetHttpProtocolOptions() *corev3.Http1ProtocolOptions
	GetHttp2ProtocolOptions() *corev3.Http2ProtocolOptions
}

func (o *httpOptions) compile(ctx extension.Context, cfg *clusterv3.Cluster, hasTLS bool) {
	all := ctx.Field("typed_extension_protocol_options")
	for _, key := range slices.Sorted(maps.Keys(cfg.GetTypedExtensionProtocolOptions())) {
		if key != httpOptionsKey {
			all.Key(key).Fail("these options are not supported", "remove them, or put HTTP options under "+httpOptionsKey)
		}
	}
	if packed, ok := cfg.GetTypedExtensionProtocolOptions()[httpOptionsKey]; ok {
		at, typed := all.Key(httpOptionsKey), new(httpv3.HttpProtocolOptions)
		compile.Unpack(at.Scope, packed, typed)
		o.typed = true
		o.compileTyped(at, typed, hasTLS)
		reportSuperseded(ctx.Scope, cfg)
	} else {
		o.compileDeprecated(ctx.Scope, cfg, hasTLS)
	}

	o.codec.Panics = ctx.Panics
	if limit := cfg.GetMaxRequestsPerConnection(); limit != nil {
		if o.codec.MaxRequests != 0 {
			ctx.Field("max_requests_per_connection").Fail("it is also set in common_http_protocol_options", "remove this one")
		}
		o.codec.MaxRequests = int(limit.GetValue())
	}
}

func (o *httpOptions) compileTyped(ctx extension.Context, cfg *httpv3.HttpProtocolOptions, hasTLS bool) {
	var versions versionOptions = cfg.GetExplicitHttpConfig()
	field := "explicit_http_config"
	switch {
	case cfg.GetUseDownstreamProtocolConfig() != nil:
		versions, field, o.followClient = cfg.GetUseDownstreamProtocolConfig(), "use_downstream_protocol_config", true
	case cfg.GetAutoConfig() != nil:
		versions, field, o.protocol = cfg.GetAutoConfig(), "auto_config", pool.Negotiated
		if !hasTLS {
			ctx.Field("auto_config").Fail("the protocol is chosen by ALPN, which needs TLS", "add a TLS transport_socket, or use explicit_http_config")
		}
	case versions.GetHttp2ProtocolOptions() != nil:
		o.protocol = pool.HTTP2
	}
	o.compileShared(ctx.Scope, ctx.Scope.Field(field), cfg, versions, hasTLS)
	o.hashPolicies = hashpolicy.Compile(ctx.Scope.Field("hash_policy"), cfg.GetHashPolicy())
	o.compileHTTP3(cfg)
	o.filters = ctx.Registry.CompileUpstreamChain(ctx.Field("http_filters"), cfg.GetHttpFilters())
}

func (o *httpOptions) compileDeprecated(s compile.Scope, cfg *clusterv3.Cluster, hasTLS bool) {
	switch {
	case cfg.GetProtocolSelection() == clusterv3.Cluster_USE_DOWNSTREAM_PROTOCOL:
		o.followClient = true
	case cfg.GetHttp2ProtocolOptions() != nil:
		o.protocol = pool.HTTP2
		if cfg.GetHttpProtocolOptions() != nil {
			s.Field("http_protocol_options").Fail("options are given for both HTTP/1 and HTTP/2",
				"remove one, or set protocol_selection: USE_DOWNSTREAM_PROTOCOL")
		}
	}
	o.compileShared(s, s, cfg, cfg, hasTLS)
}

func (o *httpOptions) compileShared(s, versionsAt compile.Scope, cfg sharedOptions, versions versionOptions, hasTLS bool) {
	common := cfg.GetCommonHttpProtocolOptions()
	o.codec = protocol.Compile(versionsAt, common, versions.GetHttpProtocolOptions(), versions.GetHttp2ProtocolOptions())
	if o.codec.HTTP1.IgnoresUpgrade != nil {
		versionsAt.Field("http_protocol_options").Field("ignore_http_11_upgrade").Fail(
			"it applies only to clients' requests", "move it to the connection manager's http_protocol_options")
	}
	o.maxStreamDuration = compile.Duration(common.GetMaxStreamDuration(), 0)
	if common.GetHeadersWithUnderscoresAction() != corev3.HttpProtocolOptions_ALLOW {
		s.Field("common_http_protocol_options").Field("headers_with_underscores_action").Fail(
			"it applies only to clients' requests", "move it to the connection manager's common_http_protocol_options")
	}

	at, upstream := s.Field("upstream_http_protocol_options"), cfg.GetUpstreamHttpProtocolOptions()
	o.names = autoNames{sni: upstream.GetAutoSni(), verify: upstream.GetAutoSanValidation(), stated: upstream != nil}
	if header := upstream.GetOverrideAutoSniHeader(); header != "" && header != ":authority" {
		o.names.header = compile.HeaderName(at.Field("override_auto_sni_header"), header)
	}
	if !hasTLS && (o.names.sni || o.names.verify) {
		at.Warn("the cluster has no TLS transport_socket, so no name is sent or verified")
	}
}

// reportSuperseded points out the deprecated fields that typed options replace, as they do in Envoy.
func reportSuperseded(s compile.Scope, cfg *clusterv3.Cluster) {
	const cause = "it has no effect beside typed_extension_protocol_options"
	if cfg.GetUpstreamHttpProtocolOptions() != nil {
		// Going on without it could skip a check of the upstream's name.
		s.Field("upstream_http_protocol_options").Fail(cause, "move it there")
	}
	fields := cfg.ProtoReflect()
	for _, name := range []string{"common_http_protocol_options", "http_protocol_options", "http2_protocol_options", "protocol_selection"} {
		if fields.Has(fields.Descriptor().Fields().ByName(protoreflect.Name(name))) {
			s.Field(name).Warn(cause + "; move it there")
		}
	}
}

package manager

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	earlyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/early_header_mutation/header_mutation/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// requestRules say how a client's headers are cleaned and completed before the filters run.
type requestRules struct {
	forwarding  forwardingRules
	clientCerts clientCertRules
	// clientCertMatcher, if not nil, may choose other rules for a request.
	clientCertMatcher *unified.Matcher[clientCertRules]
	underscores       underscoreRule
	via               string
	// node is set if requests are to name it, under add_user_agent.
	node *corev3.Node
	id   requestIDRules
	// early runs before anything reads the headers.
	early headeredit.Mutations
	// undetected counts the requests that a detector refuses. It is nil without detectors.
	undetected *stats.Counter
}

func compileRequestRules(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) requestRules {
	r := requestRules{
		forwarding:        compileForwardingRules(ctx.Scope, cfg, ctx.LocalIPv6),
		clientCerts:       clientCertRules{cfg.GetForwardClientCertDetails(), cfg.GetSetCurrentClientCertDetails()},
		clientCertMatcher: compileClientCertMatcher(ctx, cfg),
		underscores:       underscoreRule{cfg.GetCommonHttpProtocolOptions().GetHeadersWithUnderscoresAction()},
		via:               cfg.GetVia(),
		id:                compileRequestIDRules(ctx.Scope, cfg),
		early:             compileEarlyMutations(ctx.Scope.Field("early_header_mutation_extensions"), cfg.GetEarlyHeaderMutationExtensions()),
	}
	if r.forwarding.detectors != nil {
		r.undetected = ctx.Stats.Counter("downstream_rq_rejected_via_ip_detection")
	}
	if cfg.GetAddUserAgent().GetValue() {
		if r.node = ctx.Node; r.node.GetCluster() == "" {
			ctx.Field("add_user_agent").Warn("the user agent is the node's cluster, which is empty; set node.cluster in the bootstrap")
		}
	}
	return r
}

func compileEarlyMutations(s compile.Scope, list []*corev3.TypedExtensionConfig) (all headeredit.Mutations) {
	for i, extension := range list {
		var cfg earlyv3.HeaderMutation
		if at := s.Index(i).Field("typed_config"); compile.Unpack(at, extension.GetTypedConfig(), &cfg) {
			all = append(all, headeredit.CompileMutations(at.Field("mutations"), cfg.GetMutations())...)
		}
	}
	return all
}

func (r *requestRules) describePeer(conn *message.Conn) peer {
	p := peer{ip: socket.AddrPort(conn.RemoteAddr()).Addr(), localPort: socket.AddrPort(conn.LocalAddr()).Port(), scheme: "http"}
	p.forwardedFor = r.forwarding.entryFor(p.ip)
	if conn.TLS != nil {
		p.scheme = "https"
		if p.hasClientCert = len(conn.TLS.PeerCertificates) > 0; p.hasClientCert {
			p.clientCert = r.clientCerts.describe(conn.LocalCertificate, conn.TLS.PeerCertificates)
		}
	}
	if scheme, listed := r.forwarding.schemes[p.localPort]; listed && conn.Local != nil {
		p.scheme = scheme
	}
	return p
}

// screen comes before a route table is chosen. It returns the reply to a request that cannot go on, or nil.
func (r *requestRules) screen(req *message.Request, p *peer) *message.Response {
	header := &req.Header
	switch {
	case r.forwarding.isFirstHop() && req.Scheme == "https" && p.scheme != "https" && req.Info.Protocol < message.HTTP2:
		return refuse(req, breach(req, 403, "https_url_on_plaintext_connection"))
	case !r.underscores.apply(header):
		return refuse(req, underscoreBreach(req))
	case !dropHopByHop(header, req.Upgrade != ""):
		return refuse(req, breach(req, 400, "connection_header_rejected"))
	}
	if r.early != nil {
		r.early.Apply(header, format.Input{Request: req, Info: req.Info})
	}
	return nil
}

// complete follows screen, and returns as it does.
func (r *requestRules) complete(req *message.Request, p *peer, internalOnly []string) *message.Response {
	header := &req.Header
	dropInvalidReferer(header)
	if status := r.forwarding.identifyClient(req, p); status != 0 {
		r.undetected.Inc()
		return message.LocalReply(req, status, "", "rejecting_because_detection_failed")
	}
	edge := r.forwarding.useRemoteAddress && !req.Info.Internal
	dropPrivileged(req, edge, internalOnly)
	r.forwarding.describeClient(req, p, edge)
	r.forwardClientCert(req, p)

	if r.node != nil {
		nameNode(header, r.node)
	}
	if r.via != "" {
		appendToList(header, "via", ", ", r.via)
	}
	r.id.apply(header, edge)
	return nil
}

// breach describes what Envoy's codec would have refused.
func breach(req *message.Request, status int, why string) *codec.BadRequest {
	prefix := "http1."
	switch req.Info.Protocol {
	case message.HTTP2:
		prefix = "http2."
	case message.HTTP3:
		prefix = "http3."
	}
	return &codec.BadRequest{Status: status, Body: http.StatusText(status), Details: prefix + why}
}

func refuse(req *message.Request, why *codec.BadRequest) *message.Response {
	req.Info.Flags |= message.DownstreamProtocolError
	return message.LocalReply(req, why.Status, why.Body, why.Details)
}

// dropPrivileged removes the headers that only trusted clients may send.
func dropPrivileged(req *message.Request, edge bool, internalOnly []string) {
	external := !req.Info.Internal
	req.Header.DelFunc(func(f message.Field) bool {
		switch name, isEnvoy := strings.CutPrefix(f.Name, "x-envoy-"); {
		case external && slices.Contains(internalOnly, f.Name):
			return true
		case !isEnvoy:
			return false
		default:
			return name == "internal" || external && steersRouter(name) || edge && describesOrigin(name)
		}
	})
}

func steersRouter(name string) bool {
	switch name {
	case "retry-on", "retry-grpc-on", "max-retries", "retriable-status-codes", "retriable-header-names",
		"upstream-rq-timeout-ms", "upstream-rq-per-try-timeout-ms", "upstream-rq-timeout-alt-response",
		"upstream-alt-stat-name", "expected-rq-timeout-ms", "hedge-on-per-try-timeout", "force-trace",
		"ip-tags", "original-url":
		return true
	}
	return false
}

func describesOrigin(name string) bool {
	switch name {
	case "decorator-operation", "downstream-service-cluster", "downstream-service-node", "original-path", "original-host":
		return true
	}
	return false
}

// dropInvalidReferer enforces RFC 9110: one URI reference, without a fragment or user.
func dropInvalidReferer(header *message.Header) {
	referer, found := header.Joined("referer")
	if !found {
		return
	}
	parsed, err := url.Parse(referer)
	if err != nil || parsed.User != nil || strings.Contains(referer, "#") || referer != header.Get("referer") {
		header.Del("referer")
	}
}

func nameNode(header *message.Header, node *corev3.Node) {
	header.Set("x-envoy-downstream-service-cluster", node.GetCluster())
	if header.Get("user-agent") == "" {
		header.Set("user-agent", node.GetCluster())
	}
	if node.GetId() != "" {
		header.Set("x-envoy-downstream-service-node", node.GetId())
	}
}

// appendToList leaves one field of that name, with member at the end of its value.
func appendToList(header *message.Header, name, separator, member string) {
	if list, _ := header.Joined(name); list != "" {
		member = list + separator + member
	}
	header.Set(name, member)
}

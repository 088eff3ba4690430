// Package proxyprotocol is the listener filter that takes a client's addresses from a PROXY header.
package proxyprotocol

import (
	"cmp"
	"encoding/base64"
	"errors"
	"maps"
	"net"
	"slices"
	"unicode/utf8"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	proxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/proxy_protocol/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proxyproto"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultNamespace = "envoy.filters.listener.proxy_protocol"

var (
	errMissing    = errors.New("the client sent no PROXY header")
	errDisallowed = errors.New("the client's PROXY header is of a version in disallowed_versions")
)

// Extension registers envoy.filters.listener.proxy_protocol.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&proxyv3.ProxyProtocol{}, "rules", "allow_requests_without_proxy_protocol", "pass_through_tlvs", "disallowed_versions", "stat_prefix").
				Only("tlv_location", "DYNAMIC_METADATA"),
			support.Honour(&proxyv3.ProxyProtocol_Rule{}, "tlv_type", "on_tlv_present"),
			support.Honour(&proxyv3.ProxyProtocol_KeyValuePair{}, "metadata_namespace", "key", "value_string_encoding"),
		},
		ListenerFilter: extension.NewFactory(build),
	}
}

type filter struct {
	versions [2]version
	optional bool
	rules    map[byte]*proxyv3.ProxyProtocol_KeyValuePair
	passes   proxyproto.Types

	missingAllowed, missingDisallowed, failed *stats.Counter
}

type version struct {
	signature string
	read      func(proxyproto.Peek) (proxyproto.Header, int, error)
	allowed   bool

	found, disallowed, malformed *stats.Counter
}

func build(ctx extension.Context, cfg *proxyv3.ProxyProtocol) message.ListenerFilter {
	scope := ctx.RootStats.Sub("proxy_proto")
	if prefix := cfg.GetStatPrefix(); prefix != "" {
		scope = scope.Labelled("envoy_proxy_protocol_prefix", prefix)
	}
	scope = ctx.HoldStats(scope)
	f := &filter{
		versions: [2]version{
			corev3.ProxyProtocolConfig_V1: {signature: proxyproto.SignatureV1, read: proxyproto.ReadV1},
			corev3.ProxyProtocolConfig_V2: {signature: proxyproto.SignatureV2, read: proxyproto.ReadV2},
		},
		optional:          cfg.GetAllowRequestsWithoutProxyProtocol(),
		rules:             make(map[byte]*proxyv3.ProxyProtocol_KeyValuePair),
		passes:            proxyproto.CompileTypes(cfg.GetPassThroughTlvs()),
		missingAllowed:    scope.Counter("not_found_allowed"),
		missingDisallowed: scope.Counter("not_found_disallowed"),
		failed:            ctx.RootStats.Counter("downstream_cx_proxy_proto_error"),
	}
	for i, name := range [...]string{"versions.v1", "versions.v2"} {
		v, own := &f.versions[i], scope.Sub(name)
		v.allowed = !slices.Contains(cfg.GetDisallowedVersions(), corev3.ProxyProtocolConfig_Version(i))
		v.found, v.disallowed, v.malformed = own.Counter("found"), own.Counter("disallowed"), own.Counter("error")
	}
	if !f.versions[0].allowed && !f.versions[1].allowed {
		ctx.Field("disallowed_versions").Fail("every version is disallowed", "allow one, or remove the filter")
	}
	for i, rule := range cfg.GetRules() {
		if rule.GetOnTlvPresent() == nil {
			ctx.Field("rules").Index(i).Fail("the rule does nothing", "add on_tlv_present")
		}
		f.rules[byte(rule.GetTlvType())] = rule.GetOnTlvPresent()
	}
	return f
}

func (f *filter) Inspect(a *message.Arrival) error {
	for i := range f.versions {
		v := &f.versions[i]
		if f.optional && !v.allowed {
			continue
		}
		switch found, err := proxyproto.StartsWith(a.Peek, v.signature); {
		case err != nil:
			return err
		case found:
			return f.take(v, a)
		}
	}
	if f.optional {
		f.missingAllowed.Inc()
		return nil
	}
	f.missingDisallowed.Inc()
	f.failed.Inc()
	return errMissing
}

func (f *filter) take(v *version, a *message.Arrival) error {
	if !v.allowed {
		v.found.Inc()
		v.disallowed.Inc()
		return errDisallowed
	}
	header, size, err := v.read(a.Peek)
	if err != nil {
		if errors.Is(err, proxyproto.ErrMalformed) {
			v.malformed.Inc()
			f.failed.Inc()
		}
		return err
	}
	v.found.Inc()
	a.Consume(size)
	if !header.Source.IsValid() {
		return nil
	}
	conn := a.Conn
	conn.Remote = net.TCPAddrFromAddrPort(header.Source)
	if header.Destination != socket.AddrPort(conn.LocalAddr()) {
		conn.Local = net.TCPAddrFromAddrPort(header.Destination)
	}
	for _, tlv := range header.TLVs {
		if rule := f.rules[tlv.Type]; rule != nil {
			record(conn, rule, tlv.Value)
		}
		if f.passes[tlv.Type] {
			conn.ProxyTLVs = append(conn.ProxyTLVs, tlv)
		}
	}
	return nil
}

// record keeps a key's first value. It copies, since the listener may start its filters afresh.
func record(conn *message.Conn, rule *proxyv3.ProxyProtocol_KeyValuePair, value string) {
	namespace := cmp.Or(rule.GetMetadataNamespace(), defaultNamespace)
	if _, taken := conn.Metadata[namespace].GetFields()[rule.GetKey()]; taken {
		return
	}
	if rule.GetValueStringEncoding() == proxyv3.ProxyProtocol_KeyValuePair_BASE64 {
		value = base64.StdEncoding.EncodeToString([]byte(value))
	}
	fields := map[string]*structpb.Value{rule.GetKey(): structpb.NewStringValue(sanitise(value))}
	maps.Copy(fields, conn.Metadata[namespace].GetFields())
	metadata := make(map[string]*structpb.Struct)
	maps.Copy(metadata, conn.Metadata)
	metadata[namespace] = &structpb.Struct{Fields: fields}
	conn.Metadata = metadata
}

// sanitise replaces each byte that is not part of valid UTF-8.
func sanitise(value string) string {
	text := []byte(value)
	for i := 0; i < len(text); {
		r, size := utf8.DecodeRune(text[i:])
		if r == utf8.RuneError && size == 1 {
			text[i] = '!'
		}
		i += size
	}
	return string(text)
}

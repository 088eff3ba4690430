package proxyproto

import (
	"net"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const (
	// checksumType covers the header that it came in, and so would spoil any other.
	checksumType = 0x03
	// perHostKey is the typed metadata in which an endpoint has TLVs of its own.
	perHostKey = "envoy.transport_sockets.proxy_protocol"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.ProxyProtocolConfig{}, "version", "pass_through_tlvs", "added_tlvs"),
		support.Honour(&corev3.ProxyProtocolPassThroughTLVs{}, "match_type", "tlv_type"),
		support.Honour(&corev3.TlvEntry{}, "type", "value", "format_string"),
	}
}

// Types is a set of types of TLV.
type Types [256]bool

// CompileTypes returns those that pass through, which are none if cfg is nil.
func CompileTypes(cfg *corev3.ProxyProtocolPassThroughTLVs) (types Types) {
	for i := range types {
		types[i] = cfg != nil && i != checksumType &&
			(cfg.GetMatchType() == corev3.ProxyProtocolPassThroughTLVs_INCLUDE_ALL || slices.Contains(cfg.GetTlvType(), uint32(i)))
	}
	return types
}

// Entries are TLVs that the configuration gives.
type Entries []entry

type entry struct {
	message.ProxyTLV
	// template is nil for a fixed value.
	template *format.Body
}

// compileEntries compiles a list of TLVs. s is the list's position.
func compileEntries(s compile.Scope, list []*corev3.TlvEntry) (entries Entries) {
	for i, cfg := range list {
		e := entry{ProxyTLV: message.ProxyTLV{Type: byte(cfg.GetType()), Value: string(cfg.GetValue())}}
		if (e.Value == "") == (cfg.GetFormatString() == nil) {
			s.Index(i).Fail("a TLV needs one source for its value", "set either value or format_string")
		}
		if tlvOverhead+len(e.Value) > maxTLVBytes {
			s.Index(i).Field("value").Fail("the value does not fit in a PROXY header", "keep it under 64 kB")
		}
		if cfg.GetFormatString() != nil {
			e.template = format.CompileBody(s.Index(i).Field("format_string"), cfg.GetFormatString())
		}
		entries = append(entries, e)
	}
	return entries
}

// For returns the TLVs for one client.
func (entries Entries) For(info *message.Info) (tlvs []message.ProxyTLV) {
	for _, e := range entries {
		if e.template != nil {
			e.Value = string(e.template.Append(nil, format.Input{Info: info}))
		}
		tlvs = append(tlvs, e.ProxyTLV)
	}
	return tlvs
}

// CompilePerHost returns the TLVs in an endpoint's metadata. s is the position of the message that holds cfg.
func CompilePerHost(s compile.Scope, cfg *corev3.Metadata) []message.ProxyTLV {
	packed, ok := cfg.GetTypedFilterMetadata()[perHostKey]
	if !ok {
		return nil
	}
	at, host := s.Field("metadata").Field("typed_filter_metadata").Key(perHostKey), new(corev3.PerHostConfig)
	compile.Unpack(at, packed, host)
	if slices.ContainsFunc(host.GetAddedTlvs(), func(e *corev3.TlvEntry) bool { return e.GetFormatString() != nil || e.GetType() > 255 }) {
		at.Field("added_tlvs").Fail("an endpoint's TLV takes a type below 256 and a fixed value", "correct it, or move it to the transport socket's added_tlvs")
		return nil
	}
	return compileEntries(at.Field("added_tlvs"), host.GetAddedTlvs()).For(nil)
}

// Sender is a compiled ProxyProtocolConfig.
type Sender struct {
	binary bool
	passes Types
	added  Entries
}

// CompileSender compiles cfg, which stands at s. A nil one is version 1.
func CompileSender(s compile.Scope, cfg *corev3.ProxyProtocolConfig) *Sender {
	sender := &Sender{
		binary: cfg.GetVersion() == corev3.ProxyProtocolConfig_V2,
		passes: CompileTypes(cfg.GetPassThroughTlvs()),
		added:  compileEntries(s.Field("added_tlvs"), cfg.GetAddedTlvs()),
	}
	if !sender.binary && (cfg.GetPassThroughTlvs() != nil || len(sender.added) > 0) {
		s.Field("version").Fail("version 1 cannot carry TLVs", "write version: V2, or remove added_tlvs and pass_through_tlvs")
	}
	return sender
}

// ForClient returns the header that describes info.Conn, and whether every TLV fitted. Of the
// TLVs of one type it sends those of the endpoint, or else those that are added, or else the client's.
func (s *Sender) ForClient(info *message.Info, endpoint []message.ProxyTLV) (encoded []byte, whole bool) {
	h := Header{Source: socket.AddrPort(info.Conn.RemoteAddr()), Destination: socket.AddrPort(info.Conn.LocalAddr())}
	if !s.binary {
		return h.V1(), true
	}
	passed := slices.DeleteFunc(slices.Clone(info.Conn.ProxyTLVs), func(tlv message.ProxyTLV) bool { return !s.passes[tlv.Type] })
	var taken Types
	for _, level := range [...][]message.ProxyTLV{endpoint, s.added.For(info), passed} {
		above := taken
		for _, tlv := range level {
			if !above[tlv.Type] {
				h.TLVs, taken[tlv.Type] = append(h.TLVs, tlv), true
			}
		}
	}
	return h.V2()
}

// ForSelf returns the header for a connection that has no client, such as a health check's.
func (s *Sender) ForSelf(conn net.Conn) []byte {
	if s.binary {
		encoded, _ := Header{}.V2()
		return encoded
	}
	return Header{Source: socket.AddrPort(conn.LocalAddr()), Destination: socket.AddrPort(conn.RemoteAddr())}.V1()
}

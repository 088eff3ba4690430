package unified

import (
	"crypto/x509"
	"net/netip"
	"strconv"
	"strings"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	environmentv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/environment_variable/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/network/v3"
	sslv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/ssl/v3"
	socketv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/transport_socket/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tlstext"
)

// reader returns an input's text with Matched, or NoMatch if it has none, or Pending.
type reader func(Data) (string, Result)

func found(value string, ok bool) (string, Result) { return value, resultOf(ok) }

func ifAny(value string) (string, Result) { return found(value, value != "") }

func (l *leaves) need(s compile.Scope, packed *anypb.Any, kind Inputs) {
	if l.allowed&kind != kind {
		s.Failf("docs/reference/matchers.md lists the inputs of each place", "input %s is not available here", compile.TypeName(packed))
	}
	l.used |= kind
}

func (l *leaves) textInput(s compile.Scope, packed *anypb.Any) reader {
	cfg := unpack(packed)
	for _, family := range [...]func(compile.Scope, proto.Message) (reader, Inputs){httpInput, networkInput, otherInput} {
		if read, kind := family(s, cfg); read != nil {
			l.need(s, packed, kind)
			return read
		}
	}
	switch cfg.(type) {
	case *networkv3.DynamicMetadataInput:
		s.Fail("this input is not text", "match it in a list, with envoy.extensions.matching.input_matchers.metadata.v3.Metadata")
	case *xdsmatcherv3.HttpAttributesCelMatchInput:
		s.Fail("this input is not text", "match it in a list, with xds.type.matcher.v3.CelMatcher")
	default:
		s.Failf("docs/reference/matchers.md lists the inputs", "type %q is not an input", compile.TypeName(packed))
	}
	return func(Data) (string, Result) { return "", Pending }
}

func (l *leaves) metadataInput(s compile.Scope, packed *anypb.Any) func(Data) *structpb.Value {
	cfg, ok := unpack(packed).(*networkv3.DynamicMetadataInput)
	if !ok {
		s.Fail("a Metadata matcher cannot read this input", "use envoy.extensions.matching.common_inputs.network.v3.DynamicMetadataInput")
	}
	l.need(s, packed, Connection)
	return func(d Data) *structpb.Value { return valueAt(d.dynamicMetadata()[cfg.GetFilter()], cfg.GetPath()) }
}

func valueAt[Segment interface{ GetKey() string }](within *structpb.Struct, path []Segment) (value *structpb.Value) {
	for _, segment := range path {
		value = within.GetFields()[segment.GetKey()]
		within = value.GetStructValue()
	}
	return value
}

func httpInput(_ compile.Scope, input proto.Message) (reader, Inputs) {
	switch cfg := input.(type) {
	case *matcherv3.HttpRequestHeaderMatchInput:
		name := matcher.LowerASCII(cfg.GetHeaderName())
		return func(d Data) (string, Result) { return found(d.Request.Lookup(name)) }, Request
	case *matcherv3.HttpRequestQueryParamMatchInput:
		return func(d Data) (string, Result) { return queryParameter(d, cfg.GetQueryParam()) }, Request
	case *matcherv3.HttpResponseTrailerMatchInput:
		name := matcher.LowerASCII(cfg.GetHeaderName())
		return func(d Data) (string, Result) { return trailer(d.ResponseTrailer, name) }, ResponseTrailers
	case *matcherv3.HttpResponseHeaderMatchInput:
		name := matcher.LowerASCII(cfg.GetHeaderName())
		return ofResponse(func(r *message.Response) (string, bool) { return r.Lookup(name) })
	case *matcherv3.HttpResponseStatusCodeMatchInput:
		return ofResponse(func(r *message.Response) (string, bool) { return r.Lookup(":status") })
	case *matcherv3.HttpResponseStatusCodeClassMatchInput:
		return ofResponse(func(r *message.Response) (string, bool) { return strconv.Itoa(r.Status/100) + "xx", r.Status < 600 })
	case *matcherv3.HttpResponseLocalReplyMatchInput:
		return ofResponse(func(r *message.Response) (string, bool) { return strconv.FormatBool(r.Local), true })
	}
	return nil, 0
}

func ofResponse(read func(*message.Response) (string, bool)) (reader, Inputs) {
	return func(d Data) (string, Result) {
		if d.Response == nil {
			return "", Pending
		}
		return found(read(d.Response))
	}, Response
}

func trailer(fields *message.Header, name string) (string, Result) {
	if fields == nil {
		return "", Pending
	}
	return found(fields.Joined(name))
}

// queryParameter returns the first value, decoded.
func queryParameter(d Data, name string) (string, Result) {
	if d.Request.Path == "" {
		return d.unavailable()
	}
	return found(lookup.DecodedQuery(d.Request.Path, name))
}

func networkInput(s compile.Scope, input proto.Message) (reader, Inputs) {
	switch cfg := input.(type) {
	case *networkv3.DestinationIPInput:
		return func(d Data) (string, Result) { return ipOf(d.destination()) }, Addresses
	case *networkv3.DestinationPortInput:
		return func(d Data) (string, Result) { return portOf(d.destination()) }, Addresses
	case *networkv3.SourceIPInput:
		return func(d Data) (string, Result) { return ipOf(d.source()) }, Addresses
	case *networkv3.SourcePortInput:
		return func(d Data) (string, Result) { return portOf(d.source()) }, Addresses
	case *networkv3.DirectSourceIPInput:
		return func(d Data) (string, Result) { return ipOf(d.directSource()) }, Connection
	case *networkv3.SourceTypeInput:
		return func(d Data) (string, Result) { return found("local", d.isLocal()) }, Connection
	case *networkv3.ServerNameInput:
		return serverName, Connection
	case *networkv3.FilterStateInput:
		return filterState(s, cfg), Connection
	case *networkv3.TransportProtocolInput:
		return func(d Data) (string, Result) { return ifAny(d.Arrival.Transport) }, Handshake
	case *networkv3.ApplicationProtocolInput:
		return func(d Data) (string, Result) {
			return found("'"+strings.Join(d.Arrival.Protocols, "','")+"'", len(d.Arrival.Protocols) > 0)
		}, Handshake
	}
	return nil, 0
}

func ipOf(addr netip.AddrPort) (string, Result) { return found(addr.Addr().String(), addr.IsValid()) }

func portOf(addr netip.AddrPort) (string, Result) {
	return found(strconv.Itoa(int(addr.Port())), addr.IsValid())
}

func serverName(d Data) (string, Result) {
	if conn := d.conn(); conn != nil {
		return ifAny(matcher.LowerASCII(conn.ServerName))
	}
	return "", NoMatch
}

func filterState(s compile.Scope, cfg *networkv3.FilterStateInput) reader {
	part := ipOf
	switch cfg.GetField() {
	case "":
		return func(d Data) (string, Result) { return found(d.filterState().Lookup(cfg.GetKey())) }
	case "ip":
	case "port":
		part = portOf
	default:
		s.Field("field").Fail("the only fields of filter state are those of an address", "write ip or port, or remove it")
	}
	return func(d Data) (string, Result) {
		value, _ := d.filterState().Lookup(cfg.GetKey())
		addr, _ := netip.ParseAddrPort(value)
		return part(addr)
	}
}

func otherInput(s compile.Scope, input proto.Message) (reader, Inputs) {
	switch cfg := input.(type) {
	case *sslv3.UriSanInput:
		return ofCertificate(joinedURIs)
	case *sslv3.DnsSanInput:
		return ofCertificate(func(cert *x509.Certificate) string { return strings.Join(cert.DNSNames, ",") })
	case *sslv3.SubjectInput:
		return ofCertificate(tlstext.Subject)
	case *environmentv3.Config:
		value, ok := s.LookupEnv(cfg.GetName())
		return func(Data) (string, Result) { return found(value, ok) }, 0
	case *socketv3.EndpointMetadataInput:
		return func(d Data) (string, Result) { return hostMetadata(d.EndpointMetadata, cfg.GetFilter(), cfg.GetPath()) }, Endpoint
	case *socketv3.LocalityMetadataInput:
		return func(d Data) (string, Result) { return hostMetadata(d.LocalityMetadata, cfg.GetFilter(), cfg.GetPath()) }, Endpoint
	}
	return nil, 0
}

func joinedURIs(cert *x509.Certificate) string {
	uris := make([]string, len(cert.URIs))
	for i, uri := range cert.URIs {
		uris[i] = uri.String()
	}
	return strings.Join(uris, ",")
}

func ofCertificate(read func(*x509.Certificate) string) (reader, Inputs) {
	return func(d Data) (string, Result) {
		switch conn := d.conn(); {
		case conn == nil || conn.TLS == nil:
			return d.unavailable()
		case len(conn.TLS.PeerCertificates) == 0:
			return "", NoMatch
		default:
			return ifAny(read(conn.TLS.PeerCertificates[0]))
		}
	}, Certificate
}

func hostMetadata[Segment interface{ GetKey() string }](metadata map[string]*structpb.Struct, namespace string, path []Segment) (string, Result) {
	if namespace == "" {
		namespace = "envoy.lb"
	}
	switch value := valueAt(metadata[namespace], path).GetKind().(type) {
	case *structpb.Value_StringValue:
		return ifAny(value.StringValue)
	case *structpb.Value_NumberValue:
		return strconv.FormatFloat(value.NumberValue, 'g', -1, 64), Matched
	case *structpb.Value_BoolValue:
		return strconv.FormatBool(value.BoolValue), Matched
	}
	return "", NoMatch
}

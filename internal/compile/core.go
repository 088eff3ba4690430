package compile

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// DataSource returns the bytes that source holds or names, read once.
func DataSource(s Scope, source *corev3.DataSource) (data []byte, ok bool) {
	switch specifier := source.GetSpecifier().(type) {
	case *corev3.DataSource_InlineBytes:
		return specifier.InlineBytes, true
	case *corev3.DataSource_InlineString:
		return []byte(specifier.InlineString), true
	case *corev3.DataSource_Filename:
		data, err := ReadFile(specifier.Filename)
		if err != nil {
			s.Field("filename").Fail(err.Error(), "name a readable file; a relative path starts at the working directory")
		}
		return data, err == nil
	case *corev3.DataSource_EnvironmentVariable:
		value, ok := s.LookupEnv(specifier.EnvironmentVariable)
		if !ok {
			s.Field("environment_variable").Failf("set it before starting the proxy", "variable %s is not set", specifier.EnvironmentVariable)
		}
		return []byte(value), ok
	}
	s.Fail("no data is given", "set filename, inline_string, inline_bytes or environment_variable")
	return nil, false
}

// Address returns a *net.TCPAddr for an IP address and port, or a *net.UnixAddr for a pipe.
func Address(s Scope, address *corev3.Address) (addr net.Addr, ok bool) {
	if pipe := address.GetPipe(); pipe != nil {
		return &net.UnixAddr{Net: "unix", Name: pipe.GetPath()}, true
	}
	if address.GetEnvoyInternalAddress() != nil {
		s.Field("envoy_internal_address").Fail("only a cluster's endpoint can be an internal listener", "set socket_address or pipe")
		return nil, false
	}
	socket := address.GetSocketAddress()
	if socket == nil {
		s.Fail("no address is given", "set socket_address or pipe")
		return nil, false
	}
	ip, err := netip.ParseAddr(socket.GetAddress())
	if err != nil {
		s.Field("socket_address").Field("address").Failf(
			"write an IP address; only STRICT_DNS and LOGICAL_DNS clusters take a host name",
			"%q is not an IP address", socket.GetAddress())
		return nil, false
	}
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, uint16(socket.GetPortValue()))), true
}

// Prefixes returns a list of address ranges. s is the list's position.
func Prefixes(s Scope, list []*corev3.CidrRange) (prefixes []netip.Prefix) {
	for i, cidr := range list {
		prefix, err := netip.ParsePrefix(fmt.Sprint(cidr.GetAddressPrefix(), "/", cidr.GetPrefixLen().GetValue()))
		if err != nil {
			s.Index(i).Fail("this is not an address range", "write an IP address in address_prefix and a prefix_len that fits it")
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	return prefixes
}

// HeaderName returns name in lower case, if it can be the name of a regular header.
func HeaderName(s Scope, name string) string {
	if !httpguts.ValidHeaderFieldName(name) {
		s.Failf("use letters, digits and hyphens", "%q is not a valid header name", name)
	}
	return strings.ToLower(name)
}

// TypeName returns the full name of the message in an Any.
func TypeName(packed *anypb.Any) string {
	url := packed.GetTypeUrl()
	return url[strings.LastIndexByte(url, '/')+1:]
}

// Unpack fills into from packed, which must hold a message of that type. s is packed's position.
func Unpack(s Scope, packed *anypb.Any, into proto.Message) bool {
	want := into.ProtoReflect().Descriptor().FullName()
	fix := fmt.Sprintf(`set "@type" to type.googleapis.com/%s`, want)
	switch {
	case packed.GetTypeUrl() == "":
		s.Fail("no type is given", fix)
	case !packed.MessageIs(into):
		s.Failf(fix, "type %s is not supported here", TypeName(packed))
	case packed.UnmarshalTo(into) != nil:
		s.Failf("check what produced it", "the value is not a valid %s", want)
	default:
		return true
	}
	return false
}

// Pack returns a resource as an Any, for a dump.
func Pack(msg proto.Message) *anypb.Any {
	// Marshalling fails only on invalid UTF-8, which decoding has refused.
	packed, _ := anypb.New(msg)
	return packed
}

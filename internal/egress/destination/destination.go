// Package destination gives a forward proxy one spelling for each place that a request can go.
package destination

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

// The filter state that the gate leaves for routes, clusters and internal listeners.
const (
	// StateKey holds what [Destination.String] returns.
	StateKey = "sendling.destination"
	// CallerKey holds the caller's name, or is empty.
	CallerKey = "sendling.caller"
	// SchemeKey holds http or https, and is empty for CONNECT.
	SchemeKey = "sendling.scheme"
	// HostKey and PortKey are where a dynamic forward proxy cluster looks.
	HostKey = message.DynamicHostKey
	PortKey = message.DynamicPortKey
)

// The ports that schemes imply.
const (
	HTTPPort  uint16 = 80
	HTTPSPort uint16 = 443
)

// Destination is a host and port in canonical form, so == compares two of them.
type Destination struct {
	// Host is a name in lower case without a final dot, or an IP address without brackets.
	Host string
	Port uint16
}

// Parse reads host or host:port. With a defaultPort of zero the port is required. It refuses
// whatever two programs might take for different places. Its errors do not quote the text.
func Parse(authority string, defaultPort uint16) (Destination, error) {
	if strings.Contains(authority, "@") {
		return Destination{}, errors.New("a host cannot have a user name or password; remove all up to the @")
	}
	host, port := authority, defaultPort
	if colon := strings.LastIndexByte(authority, ':'); colon > strings.LastIndexByte(authority, ']') {
		if host = authority[:colon]; strings.Contains(host, ":") && host[0] != '[' {
			return Destination{}, errors.New("there is more than one colon; write host:port, with an IPv6 address in brackets")
		}
		digits := authority[colon+1:]
		number, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || digits[0] == '0' {
			return Destination{}, errors.New("the port is not valid; write a number from 1 to 65535, with nothing after it")
		}
		port = uint16(number)
	}
	host, err := parseHost(host)
	if err != nil {
		return Destination{}, err
	}
	if port == 0 {
		return Destination{}, errors.New("there is no port; write host:port")
	}
	return Destination{host, port}, nil
}

// DefaultPort returns the port of http for that scheme, and that of https for any other.
func DefaultPort(scheme string) uint16 {
	if scheme == "http" {
		return HTTPPort
	}
	return HTTPSPort
}

// String returns host:port, with an IPv6 address in brackets.
func (d Destination) String() string { return net.JoinHostPort(d.Host, strconv.Itoa(int(d.Port))) }

// IsSpelt reports whether text is what String returns, without making that.
func (d Destination) IsSpelt(text string) bool {
	var room [len(":65535")]byte
	host, ok := strings.CutSuffix(text, string(strconv.AppendUint(append(room[:0], ':'), uint64(d.Port), 10)))
	if strings.Contains(d.Host, ":") {
		return ok && len(host) > 2 && host[0] == '[' && host[1:len(host)-1] == d.Host && host[len(host)-1] == ']'
	}
	return ok && host == d.Host
}

// Authority is String without the port, if that is defaultPort.
func (d Destination) Authority(defaultPort uint16) string {
	switch {
	case d.Port != defaultPort:
		return d.String()
	case strings.Contains(d.Host, ":"):
		return "[" + d.Host + "]"
	}
	return d.Host
}

// Addr returns the host as an IP address, if it is one.
func (d Destination) Addr() (netip.Addr, bool) {
	addr, err := netip.ParseAddr(d.Host)
	return addr, err == nil
}

// IsLoopback reports whether the host is a loopback address, localhost or a name below it.
func (d Destination) IsLoopback() bool {
	if addr, ok := d.Addr(); ok {
		return addr.IsLoopback()
	}
	return d.Host == "localhost" || strings.HasSuffix(d.Host, ".localhost")
}

// HasServerName reports whether a TLS client that sent this server name asked for d's host.
func (d Destination) HasServerName(name string) bool {
	return matcher.LowerASCII(strings.TrimSuffix(name, ".")) == d.Host
}

func parseHost(host string) (string, error) {
	if inner, bracketed := strings.CutPrefix(host, "["); bracketed {
		return parseIPv6(inner)
	}
	const maxName, maxLabel = 253, 63
	name := matcher.LowerASCII(strings.TrimSuffix(host, "."))
	switch {
	case name == "":
		return "", errors.New("there is no host; write a name or an IP address")
	case strings.ContainsFunc(name, func(r rune) bool { return !isNameCharacter(r) }):
		return "", errors.New("the host has a character that no name can have; use ASCII letters, digits, hyphens and dots, and the xn-- form of an international name")
	case len(name) > maxName:
		return "", errors.New("the host is too long; a name has at most 253 characters")
	}
	var label string
	for label = range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > maxLabel {
			return "", errors.New("a part of the host is empty or too long; put 1 to 63 characters between dots")
		}
	}
	// Resolvers read 127.1, 0x7f000001 and 0177.0.0.1 as addresses, and not all alike.
	if isNumber(label) {
		if _, err := netip.ParseAddr(host); err != nil {
			return "", errors.New("the host ends in a number but is no plain IPv4 address; write four decimal numbers without leading zeros")
		}
	}
	return name, nil
}

func parseIPv6(afterBracket string) (string, error) {
	text, closed := strings.CutSuffix(afterBracket, "]")
	addr, err := netip.ParseAddr(text)
	switch {
	case !closed || err != nil || !addr.Is6():
		return "", errors.New("the brackets hold no IPv6 address; write one such as [2001:db8::1]")
	case addr.Zone() != "":
		return "", errors.New("the address has a zone; remove the % and what follows it")
	case addr.Is4In6():
		return "", errors.New("the address is an IPv4 address in IPv6 form; write it as four decimal numbers")
	}
	return addr.String(), nil
}

// isNameCharacter takes the underscore too, which container engines put in names.
func isNameCharacter(r rune) bool {
	return 'a' <= r && r <= 'z' || '0' <= r && r <= '9' || r == '-' || r == '.' || r == '_'
}

func isNumber(label string) bool {
	if digits, isHex := strings.CutPrefix(label, "0x"); isHex {
		return strings.Trim(digits, "0123456789abcdef") == ""
	}
	return strings.Trim(label, "0123456789") == ""
}

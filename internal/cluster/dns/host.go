package dns

import (
	"net/netip"
	"strings"
)

// Host is where a client asks to go: a name that no resolver could take for an address, or an
// address. Two spellings of one host are equal, but for a final dot.
type Host struct {
	// name is in lower case, and empty for an address.
	name    string
	address netip.Addr
}

// ParseHost takes a name or an IP address, without port or brackets.
func ParseHost(text string) (host Host, ok bool) {
	if isName(text) {
		return Host{name: strings.ToLower(text)}, true
	}
	address, err := netip.ParseAddr(text)
	return Host{address: address.Unmap()}, err == nil
}

// IsAddress reports whether the host is an IP address.
func (h Host) IsAddress() bool { return h.name == "" }

// String has no brackets.
func (h Host) String() string {
	if h.IsAddress() {
		return h.address.String()
	}
	return h.name
}

// Clone returns a host that shares no memory with the text that it was parsed from.
func (h Host) Clone() Host { return Host{name: strings.Clone(h.name), address: h.address} }

// SameAs reports whether a certificate for h is one for other.
func (h Host) SameAs(other Host) bool {
	return h.address == other.address && strings.TrimSuffix(h.name, ".") == strings.TrimSuffix(other.name, ".")
}

func isName(text string) bool {
	const longestName, longestLabel = 253, 63
	if text = strings.TrimSuffix(text, "."); len(text) > longestName {
		return false
	}
	var last string
	for label := range strings.SplitSeq(text, ".") {
		if last = label; label == "" || len(label) > longestLabel || strings.ContainsFunc(label, isForeignToNames) {
			return false
		}
	}
	return !isNumber(last)
}

func isForeignToNames(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
}

// isNumber goes by inet_aton, for which 2130706433, 0x7f.1 and 0177.0.0.1 are addresses.
func isNumber(label string) bool {
	if len(label) >= 2 && strings.EqualFold(label[:2], "0x") {
		return strings.Trim(label[2:], "0123456789abcdefABCDEF") == ""
	}
	return strings.Trim(label, "0123456789") == ""
}

// isLocalhost reports whether name is one of those that RFC 6761 keeps for loopback.
func isLocalhost(name string) bool {
	name = strings.TrimSuffix(name, ".")
	return strings.EqualFold(name[strings.LastIndexByte(name, '.')+1:], "localhost")
}

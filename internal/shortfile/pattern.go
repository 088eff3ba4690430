package shortfile

import (
	"cmp"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/destination"
)

const wildcard = "*"

// pattern is an entry's host and port, each canonical. The host may be * or *.NAME, and the port *.
type pattern struct{ host, port string }

func parsePattern(s compile.Scope, text, defaultPort string) (p pattern, ok bool) {
	const fix = `write it like api.example.com, "*.example.com", 192.0.2.1:8443 or "[2001:db8::1]:8443"`
	switch {
	case text == "":
		s.Fail("no host is given", fix)
		return p, false
	case strings.ContainsAny(text, "/@?"):
		s.Fail("this is a URL, not a host", "give the host alone; paths go under allow, and http:// is plaintext: true")
		return p, false
	}
	p = pattern{host: text, port: defaultPort}
	if host, port, err := net.SplitHostPort(text); err == nil {
		p = pattern{host: host, port: port}
	} else if _, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		p.host = strings.Trim(text, "[]")
	}
	// The parser that requests go through judges an example of the pattern.
	name, isWild := strings.CutPrefix(p.host, "*.")
	example := pattern{host: name, port: strings.Replace(p.port, wildcard, "1", 1)}
	if p.host == wildcard {
		example.host = "any"
	}
	parsed, err := destination.Parse(example.String(), 0)
	if err != nil || p.port != wildcard && p.port != example.port || isWild && net.ParseIP(name) != nil {
		s.Fail("this is not a host name or an address with a port, or its * is misplaced", fix+"; an international name takes its xn-- form")
		return p, false
	}
	host, port := parsed.Host, strconv.Itoa(int(parsed.Port))
	if isWild {
		p.host = "*." + host
	} else if p.host != wildcard {
		p.host = host
	}
	if p.port != wildcard {
		p.port = port
	}
	return p, true
}

func (p pattern) String() string { return net.JoinHostPort(p.host, p.port) }

func (p pattern) hasWildHost() bool { return strings.HasPrefix(p.host, wildcard) }

// address reports whether the host is written as an IP address.
func (p pattern) address() (netip.Addr, bool) {
	address, err := netip.ParseAddr(p.host)
	return address, err == nil
}

// compare puts the more specific pattern first: by its host, and then by its port.
func (p pattern) compare(other pattern) int {
	rank := func(p pattern) int {
		if p.hasWildHost() {
			return -len(p.host)
		}
		return -1 << 16
	}
	return cmp.Or(cmp.Compare(rank(p), rank(other)), cmp.Compare(strings.Count(p.port, wildcard), strings.Count(other.port, wildcard)))
}

// matcher tests a canonical destination.
func (p pattern) matcher() *matcherv3.StringMatcher {
	text := p.String()
	switch wildPort := p.port == wildcard; {
	case p.hasWildHost() && wildPort:
		return matching(".+" + regexp.QuoteMeta(p.host[1:]) + ":[0-9]+")
	case p.hasWildHost():
		return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Suffix{Suffix: text[1:]}}
	case wildPort:
		return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Prefix{Prefix: text[:len(text)-1]}}
	}
	return exactly(text)
}

func exactly(text string) *matcherv3.StringMatcher {
	return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Exact{Exact: text}}
}

func matching(expression string) *matcherv3.StringMatcher {
	return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_SafeRegex{SafeRegex: &matcherv3.RegexMatcher{Regex: expression}}}
}

// splitAddress takes host:port apart.
func splitAddress(text string) (host string, port uint32, ok bool) {
	host, digits, err := net.SplitHostPort(text)
	number, portErr := strconv.ParseUint(digits, 10, 16)
	return host, uint32(number), err == nil && portErr == nil && !strings.ContainsAny(host, "/@")
}

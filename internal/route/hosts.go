package route

import (
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/matcher"
)

// hostIndex finds a virtual host by domain: exact, longest suffix, longest prefix, then "*".
type hostIndex struct {
	exact, suffixes, prefixes domainSet
	fallback                  *virtualHost
}

// domainSet holds domains without their wildcard.
type domainSet struct {
	hosts map[string]*virtualHost
	// lengths are those of the keys, ascending.
	lengths []int
}

// add returns false if the domain is taken.
func (x *hostIndex) add(domain string, host *virtualHost) bool {
	domain = matcher.LowerASCII(domain)
	switch {
	case domain == "*":
		free := x.fallback == nil
		x.fallback = host
		return free
	case strings.HasPrefix(domain, "*"):
		return x.suffixes.add(domain[1:], host)
	case strings.HasSuffix(domain, "*"):
		return x.prefixes.add(domain[:len(domain)-1], host)
	}
	return x.exact.add(domain, host)
}

func (d *domainSet) add(key string, host *virtualHost) bool {
	if d.hosts[key] != nil {
		return false
	}
	if d.hosts == nil {
		d.hosts = make(map[string]*virtualHost)
	}
	d.hosts[key] = host
	if at, found := slices.BinarySearch(d.lengths, len(key)); !found {
		d.lengths = slices.Insert(d.lengths, at, len(key))
	}
	return true
}

func (x *hostIndex) find(authority string) *virtualHost {
	if x.exact.hosts == nil && x.suffixes.hosts == nil && x.prefixes.hosts == nil {
		return x.fallback
	}
	var onStack [128]byte
	name := append(onStack[:0], authority...)
	for i, c := range name {
		name[i] = lowerByte(c)
	}
	if host := x.exact.hosts[string(name)]; host != nil {
		return host
	}
	// A wildcard stands for at least one character.
	for _, n := range slices.Backward(x.suffixes.lengths) {
		if n < len(name) {
			if host := x.suffixes.hosts[string(name[len(name)-n:])]; host != nil {
				return host
			}
		}
	}
	for _, n := range slices.Backward(x.prefixes.lengths) {
		if n < len(name) {
			if host := x.prefixes.hosts[string(name[:n])]; host != nil {
				return host
			}
		}
	}
	return x.fallback
}

func lowerByte(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

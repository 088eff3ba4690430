package oauth2

import (
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// domains is allowed_redirect_domains, in lower case. An empty list allows any host.
type domains []string

func compileDomains(s compile.Scope, list []string) (d domains) {
	for i, entry := range list {
		domain := matcher.LowerASCII(entry)
		if !isHost(strings.TrimPrefix(domain, "*.")) {
			s.Index(i).Failf("write it like example.com, *.example.com or ::1, without a scheme, port or brackets", "%q is not a domain", entry)
		}
		d = append(d, domain)
	}
	return d
}

// checkConstant refuses a template that could never be allowed.
func (d domains) checkConstant(s compile.Scope, template *format.Template) {
	if text, constant := template.Constant(); constant && !d.admits(text) {
		s.Fail("this is not an http or https URL whose host allowed_redirect_domains allows", "write it like https://app.example.com, and list that host")
	}
}

// admits reports whether a browser may be sent to link. A host that a browser
// could read differently from us is never allowed.
func (d domains) admits(link string) bool {
	scheme, authority, _ := strings.Cut(link, "://")
	if end := strings.IndexAny(authority, "/?#"); end >= 0 {
		authority = authority[:end]
	}
	origin, err := url.Parse("//" + authority)
	if err != nil || origin.User != nil || !strings.EqualFold(scheme, "http") && !strings.EqualFold(scheme, "https") {
		return false
	}
	host := matcher.LowerASCII(origin.Hostname())
	return isHost(host) && (len(d) == 0 || slices.ContainsFunc(d, func(domain string) bool {
		suffix, wild := strings.CutPrefix(domain, "*")
		return host == domain || wild && len(host) > len(suffix) && strings.HasSuffix(host, suffix)
	}))
}

func isHost(host string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		return address.Zone() == ""
	}
	return host != "" && strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.") == ""
}

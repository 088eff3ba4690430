package secret

import (
	"crypto/x509"
	"net"
	"net/url"
	"slices"
	"strings"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
)

type sanType = tlsv3.SubjectAltNameMatcher_SanType

const (
	sanDNS   = tlsv3.SubjectAltNameMatcher_DNS
	sanURI   = tlsv3.SubjectAltNameMatcher_URI
	sanEmail = tlsv3.SubjectAltNameMatcher_EMAIL
	sanIP    = tlsv3.SubjectAltNameMatcher_IP_ADDRESS
	sanOther = tlsv3.SubjectAltNameMatcher_OTHER_NAME
)

// SANMatcher tests a certificate's subject alternative names of one type.
type SANMatcher struct {
	kind    sanType
	matches matcher.String
	// oid is the type of an otherName.
	oid x509.OID
	// untyped marks a matcher from the deprecated match_subject_alt_names.
	untyped bool
}

// Match reports whether any of the names matches. The common name is never used.
func (m SANMatcher) Match(cert *x509.Certificate) bool {
	switch m.kind {
	case sanDNS:
		return slices.ContainsFunc(cert.DNSNames, m.matches)
	case sanEmail:
		return slices.ContainsFunc(cert.EmailAddresses, m.matches)
	case sanURI:
		return slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return m.matches(uri.String()) })
	case sanIP:
		return slices.ContainsFunc(cert.IPAddresses, func(ip net.IP) bool { return m.matches(ip.String()) })
	case sanOther:
		return slices.ContainsFunc(otherNames(cert, m.oid), m.matches)
	}
	return false
}

// CompileSAN compiles the matcher at s.
func CompileSAN(s compile.Scope, cfg *tlsv3.SubjectAltNameMatcher) SANMatcher {
	san := newSANMatcher(cfg.GetSanType(), cfg.GetMatcher(), matcher.CompileString(s.Field("matcher"), cfg.GetMatcher()))
	var err error
	if san.oid, err = x509.ParseOID(cfg.GetOid()); err != nil && san.kind == sanOther {
		s.Field("oid").Failf("write the name's type in dotted numbers, such as 1.3.6.1.4.1.311.20.2.3", "%q is not an object identifier", cfg.GetOid())
	} else if cfg.GetOid() != "" && san.kind != sanOther {
		s.Field("oid").Warn("it has no effect unless san_type is OTHER_NAME")
	}
	return san
}

func compileSANs(s compile.Scope, cfg *tlsv3.CertificateValidationContext) []SANMatcher {
	var sans []SANMatcher
	for i, typed := range cfg.GetMatchTypedSubjectAltNames() {
		sans = append(sans, CompileSAN(s.Field("match_typed_subject_alt_names").Index(i), typed))
	}
	if len(sans) > 0 && len(cfg.GetMatchSubjectAltNames()) > 0 {
		s.Field("match_subject_alt_names").Warn("match_typed_subject_alt_names takes its place, as in Envoy")
	}
	for i, untyped := range cfg.GetMatchSubjectAltNames() {
		matches := matcher.CompileString(s.Field("match_subject_alt_names").Index(i), untyped)
		for _, kind := range []sanType{sanDNS, sanURI, sanEmail, sanIP} {
			san := newSANMatcher(kind, untyped, matches)
			san.untyped = true
			sans = append(sans, san)
		}
	}
	return sans
}

func newSANMatcher(kind sanType, cfg *matcherv3.StringMatcher, matches matcher.String) SANMatcher {
	if exact, ok := cfg.GetMatchPattern().(*matcherv3.StringMatcher_Exact); ok && kind == sanDNS {
		name := matcher.LowerASCII(exact.Exact)
		matches = func(san string) bool { return coversDNSName(matcher.LowerASCII(san), name) }
	}
	return SANMatcher{kind: kind, matches: matches}
}

// effectiveSANs drops the matchers that Envoy would not consult. It never drops the last
// one, since no matchers at all admit every name.
func effectiveSANs(sans []SANMatcher, spiffe bool) []SANMatcher {
	sans = prefer(sans, func(m SANMatcher) bool { return !m.untyped })
	if spiffe {
		sans = prefer(sans, func(m SANMatcher) bool { return m.kind == sanURI })
	}
	return sans
}

func prefer(sans []SANMatcher, preferred func(SANMatcher) bool) []SANMatcher {
	if !slices.ContainsFunc(sans, preferred) {
		return sans
	}
	return slices.DeleteFunc(sans, func(m SANMatcher) bool { return !preferred(m) })
}

// coversDNSName follows RFC 6125, section 6.4.3: one wildcard, in a first label that is
// not an A-label, stands for all or part of that label. Both names are in lower case.
func coversDNSName(san, name string) bool {
	if san == name {
		return true
	}
	pattern, sanDomain, _ := strings.Cut(san, ".")
	label, domain, _ := strings.Cut(name, ".")
	if label == "" || domain == "" || domain != sanDomain || strings.Count(san, "*") != 1 || strings.HasPrefix(pattern, "xn--") {
		return false
	}
	prefix, suffix, wild := strings.Cut(pattern, "*")
	rest, hasPrefix := strings.CutPrefix(label, prefix)
	return wild && hasPrefix && strings.HasSuffix(rest, suffix)
}

package manager

import (
	"crypto/tls"
	"crypto/x509"
	"strconv"
	"strings"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tlstext"
)

const clientCertHeader = "x-forwarded-client-cert"

// clientCertRules say what the upstream is told of the client's certificate.
type clientCertRules struct {
	mode    hcmv3.HttpConnectionManager_ForwardClientCertDetails
	details *hcmv3.HttpConnectionManager_SetCurrentClientCertDetails
}

// compileClientCertMatcher returns nil if every request has the same rules.
func compileClientCertMatcher(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) *unified.Matcher[clientCertRules] {
	return unified.Compile(ctx.Scope.Field("forward_client_cert_matcher"), cfg.GetForwardClientCertMatcher(), unified.Place[clientCertRules]{
		Inputs: unified.RequestInputs,
		Stats:  ctx.RootStats,
		Action: func(s compile.Scope, packed *anypb.Any) clientCertRules {
			var action hcmv3.HttpConnectionManager_ForwardClientCertConfig
			compile.Unpack(s, packed, &action)
			return clientCertRules{action.GetForwardClientCertDetails(), action.GetSetCurrentClientCertDetails()}
		},
	})
}

func (r *requestRules) forwardClientCert(req *message.Request, p *peer) {
	rules, element := r.clientCerts, p.clientCert
	if r.clientCertMatcher != nil {
		if chosen, matched := r.clientCertMatcher.Match(unified.Data{Request: req}); matched {
			if rules = chosen; p.hasClientCert {
				element = rules.describe(req.Info.Conn.LocalCertificate, req.Info.Conn.TLS.PeerCertificates)
			}
		}
	}
	rules.apply(&req.Header, p.hasClientCert, element)
}

func (r clientCertRules) apply(header *message.Header, hasCert bool, element string) {
	switch {
	case r.mode == hcmv3.HttpConnectionManager_ALWAYS_FORWARD_ONLY:
	case r.mode == hcmv3.HttpConnectionManager_SANITIZE || !hasCert:
		header.Del(clientCertHeader)
	case r.mode == hcmv3.HttpConnectionManager_APPEND_FORWARD:
		appendToList(header, clientCertHeader, ",", element)
	case r.mode == hcmv3.HttpConnectionManager_SANITIZE_SET:
		header.Set(clientCertHeader, element)
	}
}

// describe returns our element of the header, if the mode adds one.
func (r clientCertRules) describe(own *tls.Certificate, chain []*x509.Certificate) string {
	if r.mode != hcmv3.HttpConnectionManager_APPEND_FORWARD && r.mode != hcmv3.HttpConnectionManager_SANITIZE_SET {
		return ""
	}
	var pairs []string
	if own != nil {
		for _, uri := range own.Leaf.URIs {
			pairs = append(pairs, "By="+quoteIfNeeded(uri.String()))
		}
	}
	leaf := chain[0]
	pairs = append(pairs, "Hash="+tlstext.Fingerprint(leaf))
	if r.details.GetCert() {
		pairs = append(pairs, `Cert="`+tlstext.URLEncodedPEM(leaf)+`"`)
	}
	if r.details.GetChain() {
		pairs = append(pairs, `Chain="`+tlstext.URLEncodedPEM(chain...)+`"`)
	}
	if r.details.GetSubject().GetValue() {
		pairs = append(pairs, `Subject="`+tlstext.Subject(leaf)+`"`)
	}
	if r.details.GetIssuer() {
		pairs = append(pairs, `Issuer="`+tlstext.Issuer(leaf)+`"`)
	}
	if r.details.GetUri() {
		if len(leaf.URIs) == 0 {
			pairs = append(pairs, "URI=")
		}
		for _, uri := range leaf.URIs {
			pairs = append(pairs, "URI="+quoteIfNeeded(uri.String()))
		}
	}
	if r.details.GetDns() {
		for _, name := range leaf.DNSNames {
			pairs = append(pairs, "DNS="+quoteIfNeeded(name))
		}
	}
	return strings.Join(pairs, ";")
}

// quoteIfNeeded keeps a name in a certificate from adding pairs or elements of its own.
func quoteIfNeeded(value string) string {
	if strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`,;="\`, r) }) {
		return strconv.QuoteToASCII(value)
	}
	return value
}

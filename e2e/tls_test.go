package e2e

import (
	"crypto/tls"
	"net/http"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
)

func wantHandshakeFailure(t *testing.T, got reply) {
	t.Helper()
	wantEqual(t, "status", got.status, 503)
	wantContains(t, "the reply", got.body, "remote connection failure, transport failure reason: TLS_error:|")
}

func TestCertificateAndBundleRotateIndependently(t *testing.T) {
	t.Parallel()
	for _, up := range []protocol{h1, h2, h3} {
		t.Run(string(up), func(t *testing.T) {
			t.Parallel()
			clientCA, serverCA, stranger, sds := newCA(t, "client CA"), newCA(t, "server CA"), newCA(t, "stranger"), startSDS(t)
			u := startTLSUpstream(t, serverTLS(issue(t, serverCA, "up.test"), clientCA), nil)
			sds.pushCertificate("our-certificate", issue(t, clientCA, "first"))
			sds.pushBundle("their-ca", serverCA)
			p := startProxy(t, gateway(listener{},
				cluster{endpoints: []string{u.address()}, protocol: up, tls: mutualTLSFromSDS("our-certificate", "their-ca")}, sds.cluster()))
			c := p.client(h1)
			c.get("/").want(t, 200, "ok")

			// The pooled connection was verified under the old bundle, and must not be used.
			sds.pushBundle("their-ca", stranger)
			p.waitStat("sds.their-ca.update_success", 2)
			wantHandshakeFailure(t, c.get("/"))
			p.waitLog("refused_by=sendling", "their-ca", "server CA")

			sds.pushBundle("their-ca", serverCA)
			sds.pushCertificate("our-certificate", issue(t, stranger, "second"))
			p.waitStat("sds.their-ca.update_success", 3)
			p.waitStat("sds.our-certificate.update_success", 2)
			wantHandshakeFailure(t, c.get("/"))
			p.waitLog("refused_by=upstream", "our-certificate")

			sds.pushCertificate("our-certificate", issue(t, clientCA, "third"))
			p.waitStat("sds.our-certificate.update_success", 3)
			c.get("/").want(t, 200, "ok")
			wantEqual(t, "client certificate", clientName(u.last(t).TLS), "third")
		})
	}
}

func TestUpstreamNameChecks(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "CA")
	combined := func(matcher string) string {
		return "common_tls_context: {combined_validation_context: " + mapping(
			"validation_context_sds_secret_config: "+fromSDS("ca"),
			"default_validation_context: {match_typed_subject_alt_names: "+list(matcher)+"}") + "}"
	}
	bundleOnly := "common_tls_context: {validation_context_sds_secret_config: " + fromSDS("ca") + "}"
	for _, tt := range []struct {
		name, tls, wantSNI string
		wantAccepted       bool
	}{
		{"DNS name", combined("{san_type: DNS, matcher: {exact: up.test}}"), "", true},
		{"other DNS name", combined("{san_type: DNS, matcher: {exact: other.test}}"), "", false},
		{"URI", combined(`{san_type: URI, matcher: {prefix: "spiffe://prod/"}}`), "", true},
		{"name of another type", combined("{san_type: URI, matcher: {exact: up.test}}"), "", false},
		{"SNI alone checks nothing", "sni: other.test, " + bundleOnly, "other.test", true},
		{"SNI checked", "sni: up.test, auto_sni_san_validation: true, " + bundleOnly, "up.test", true},
		{"other SNI checked", "sni: other.test, auto_sni_san_validation: true, " + bundleOnly, "", false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			u, sds := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test", "spiffe://prod/up"), nil), nil), startSDS(t)
			sds.pushBundle("ca", ca)
			p := startProxy(t, gateway(listener{}, cluster{endpoints: []string{u.address()}, tls: tt.tls}, sds.cluster()))
			got := p.client(h1).get("/")
			if !tt.wantAccepted {
				wantHandshakeFailure(t, got)
				wantEqual(t, "requests forwarded", len(u.seen()), 0)
				wantEqual(t, "fail_verify_san", p.stat("cluster.up.ssl.fail_verify_san"), 1)
				return
			}
			got.want(t, 200, "ok")
			wantEqual(t, "SNI", u.last(t).TLS.ServerName, tt.wantSNI)
		})
	}
}

func TestSPIFFEValidatorKeepsTrustDomainsApart(t *testing.T) {
	t.Parallel()
	prod, staging := newCA(t, "prod"), newCA(t, "staging")
	validator := must(anypb.New(&tlsv3.SPIFFECertValidatorConfig{TrustDomains: []*tlsv3.SPIFFECertValidatorConfig_TrustDomain{
		{Name: "prod", TrustBundle: inlineBytes(prod.PEM())},
		{Name: "staging", TrustBundle: inlineBytes(staging.PEM())},
	}}))(t)
	for _, tt := range []struct {
		name       string
		signer     *devca.CA
		id         string
		wantStatus int
	}{
		{"own domain", prod, "spiffe://prod/up", 200},
		{"federated domain", staging, "spiffe://staging/up", 200},
		{"signed by the other domain", staging, "spiffe://prod/up", 503},
		{"unknown domain", prod, "spiffe://dev/up", 503},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			u, sds := startTLSUpstream(t, serverTLS(issue(t, tt.signer, "up.test", tt.id), nil), nil), startSDS(t)
			sds.pushValidation("ALL", &tlsv3.CertificateValidationContext{
				CustomValidatorConfig: &corev3.TypedExtensionConfig{Name: "envoy.tls.cert_validator.spiffe", TypedConfig: validator},
			})
			p := startProxy(t, gateway(listener{}, cluster{
				endpoints: []string{u.address()}, tls: "common_tls_context: {validation_context_sds_secret_config: " + fromSDS("ALL") + "}",
			}, sds.cluster()))
			wantEqual(t, "status", p.client(h1).get("/").status, tt.wantStatus)
		})
	}
}

func TestListenerChecksAndForwardsClientCertificates(t *testing.T) {
	t.Parallel()
	ca, u, sds := newCA(t, "CA"), startUpstream(t, nil), startSDS(t)
	sds.pushCertificate("server", issue(t, ca, "old.test", "spiffe://prod/gateway"))
	sds.pushBundle("clients", ca)
	p := startProxy(t, gateway(listener{
		tls:     "require_client_certificate: true, " + strings.Replace(mutualTLSFromSDS("server", "clients"), "{", "{alpn_protocols: [h2, http/1.1], ", 1),
		manager: "forward_client_cert_details: SANITIZE_SET, set_current_client_cert_details: {subject: true, uri: true}",
	}, u.cluster(h1), sds.cluster()))
	dial := func(via protocol, serverName string, leaves ...*devca.Leaf) *client {
		config := &tls.Config{RootCAs: ca.Pool(), ServerName: serverName}
		for _, leaf := range leaves {
			config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil }
		}
		return newClient(t, p.address("in"), via, config)
	}
	alice := issue(t, ca, "alice", "spiffe://prod/alice")

	for _, via := range []protocol{h1, h2} {
		dial(via, "old.test", alice).get("/", "X-Forwarded-Client-Cert", "URI=spiffe://prod/admin").want(t, 200, "ok")
		forwarded := u.last(t).Header.Get("X-Forwarded-Client-Cert")
		wantContains(t, "x-forwarded-client-cert", forwarded, "By=spiffe://prod/gateway;Hash=", `;Subject="CN=alice";URI=spiffe://prod/alice`)
		wantEqual(t, "the client's claim survived", strings.Contains(forwarded, "admin"), false)
		wantEqual(t, "x-forwarded-proto", u.last(t).Header.Get("X-Forwarded-Proto"), "https")
	}
	for name, c := range map[string]*client{
		"no certificate": dial(h1, "old.test"),
		"another CA":     dial(h1, "old.test", issue(t, newCA(t, "stranger"), "mallory")),
	} {
		if _, err := c.try(c.request(http.MethodGet, "/", nil)); err == nil {
			t.Errorf("a client with %s was served", name)
		}
	}
	p.waitLog("refused_by=sendling", "clients")

	sds.pushCertificate("server", issue(t, ca, "new.test"))
	p.waitStat("sds.server.update_success", 2)
	dial(h2, "new.test", alice).get("/").want(t, 200, "ok")
}

func TestCredentialOverUnverifiedTLSGetsAWarning(t *testing.T) {
	t.Parallel()
	inject, unverified := []string{injector("{name: token}")}, cluster{endpoints: []string{closedAddress(t)}, tls: "sni: up.test"}
	injecting := unverified
	injecting.filters = inject
	for name, b := range map[string]bootstrap{
		"in the listener": {listeners: []listener{{filters: inject}}, clusters: []cluster{unverified}},
		"in the cluster":  {listeners: []listener{{}}, clusters: []cluster{injecting}},
	} {
		b.secrets = []string{staticToken("token", inline(newSecret()))}
		output, code := validate(t, "envoy.yaml", b.String())
		wantEqual(t, "exit code", code, 0)
		wantContains(t, "the output with an injector "+name, output, "[warning]", "credential", "verif")
	}
}

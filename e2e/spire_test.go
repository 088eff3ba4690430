package e2e

import (
	"fmt"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
)

// pushTrustDomain sends a bundle as SPIRE's agent does: in the SPIFFE validator, with no trusted_ca.
func (s *sdsServer) pushTrustDomain(domain string, ca *devca.CA) {
	validator := must(anypb.New(&tlsv3.SPIFFECertValidatorConfig{
		TrustDomains: []*tlsv3.SPIFFECertValidatorConfig_TrustDomain{{Name: domain, TrustBundle: inlineBytes(ca.PEM())}},
	}))(s.t)
	s.pushValidation("spiffe://"+domain, &tlsv3.CertificateValidationContext{
		CustomValidatorConfig: &corev3.TypedExtensionConfig{Name: "envoy.tls.cert_validator.spiffe", TypedConfig: validator},
	})
}

// spireContext is a TLS context in the style of SPIRE's bootstraps.
func spireContext(self, peer string) string {
	named := func(name string) string {
		return fmt.Sprintf("{name: %q, sds_config: {api_config_source: {api_type: GRPC, grpc_services: {envoy_grpc: {cluster_name: sds}}}}}", name)
	}
	return "common_tls_context: " + mapping(
		"tls_certificate_sds_secret_configs: "+list(named("spiffe://prod/"+self)),
		"combined_validation_context: "+mapping(
			fmt.Sprintf(`default_validation_context: {match_typed_subject_alt_names: [{san_type: URI, matcher: {exact: "spiffe://prod/%s"}}]}`, peer),
			"validation_context_sds_secret_config: "+named("spiffe://prod")),
		`tls_params: {ecdh_curves: ["X25519:P-256:P-521:P-384"]}`)
}

// startSidecars puts two proxies, with mTLS between them, before an upstream. The back one admits "front" alone.
func startSidecars(t *testing.T, frontID string) (front, back *proxy, sds *sdsServer) {
	ca, u, sds := newCA(t, "prod"), startUpstream(t, nil), startSDS(t)
	sds.pushTrustDomain("prod", ca)
	for _, name := range []string{frontID, "back"} {
		id := "spiffe://prod/" + name
		sds.pushCertificate(id, must(ca.Issue(devca.Subject{URIs: []string{id}}))(t))
	}
	relay := extension("envoy.tcp_proxy", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in", "cluster: up")
	back = startProxy(t, gateway(listener{network: relay, tls: spireContext("back", "front")}, u.cluster(h1), sds.cluster()))
	front = startProxy(t, gateway(listener{}, cluster{endpoints: []string{back.address("in")}, tls: spireContext(frontID, "back")}, sds.cluster()))
	return front, back, sds
}

func TestSidecarsNameTheRefusalOfAnotherWorkload(t *testing.T) {
	t.Parallel()
	front, back, _ := startSidecars(t, "stranger")
	wantEqual(t, "status", front.client(h1).get("/").status, 503)
	back.waitLog("TLS handshake failed", "listener=in", "refused_by=sendling", "spiffe://prod/stranger")
	front.waitLog("TLS handshake failed", "cluster=up", "refused_by=upstream", "client_certificate=spiffe://prod/stranger")
}

func TestSidecarsOutliveAnEmptiedBundle(t *testing.T) {
	t.Parallel()
	front, back, sds := startSidecars(t, "front")
	sds.pushValidation("spiffe://prod", new(tlsv3.CertificateValidationContext))
	for _, p := range []*proxy{front, back} {
		p.waitLog("update rejected", "has SAN matchers but no CA")
	}
	front.client(h1).get("/").want(t, 200, "ok")
}

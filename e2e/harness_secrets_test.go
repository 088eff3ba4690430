package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/internal/devca"
)

// sdsServer is go-control-plane's, on a Unix socket so that it can come back at the same address.
type sdsServer struct {
	t       *testing.T
	socket  string
	secrets *cache.LinearCache
	grpc    *grpc.Server
	// rejection is the message of the latest NACK.
	rejection atomic.Value
}

func startSDS(t *testing.T) *sdsServer {
	s := &sdsServer{t: t, socket: socketPath(t), secrets: cache.NewLinearCache(resource.SecretType)}
	s.start()
	t.Cleanup(s.stop)
	return s
}

func (s *sdsServer) start() {
	callbacks := server.CallbackFuncs{StreamRequestFunc: func(_ int64, req *discoveryv3.DiscoveryRequest) error {
		if detail := req.GetErrorDetail(); detail != nil {
			s.rejection.Store(detail.GetMessage())
		}
		return nil
	}}
	s.grpc = grpc.NewServer()
	secretv3.RegisterSecretDiscoveryServiceServer(s.grpc, server.NewServer(context.Background(), s.secrets, callbacks))
	serveGRPC(s.grpc, must(net.Listen("unix", s.socket))(s.t))
}

func serveGRPC(s *grpc.Server, l net.Listener) { go func() { _ = s.Serve(l) }() }

func (s *sdsServer) stop() { s.grpc.Stop() }

// cluster is the one that fromSDS refers to.
func (s *sdsServer) cluster() cluster {
	return cluster{name: "sds", endpoints: []string{s.socket}, protocol: h2}
}

func (s *sdsServer) push(secret *tlsv3.Secret) {
	s.t.Helper()
	if err := s.secrets.UpdateResource(secret.GetName(), secret); err != nil {
		s.t.Fatal(err)
	}
}

func (s *sdsServer) pushToken(name, token string) {
	s.push(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_GenericSecret{GenericSecret: &tlsv3.GenericSecret{Secret: inlineBytes([]byte(token))}}})
}

func (s *sdsServer) pushCertificate(name string, leaf *devca.Leaf) {
	s.push(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: &tlsv3.TlsCertificate{
		CertificateChain: inlineBytes(leaf.CertPEM), PrivateKey: inlineBytes(leaf.KeyPEM),
	}}})
}

func (s *sdsServer) pushBundle(name string, ca *devca.CA) {
	s.pushValidation(name, &tlsv3.CertificateValidationContext{TrustedCa: inlineBytes(ca.PEM())})
}

func (s *sdsServer) pushValidation(name string, validation *tlsv3.CertificateValidationContext) {
	s.push(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_ValidationContext{ValidationContext: validation}})
}

func inlineBytes(data []byte) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: data}}
}

// fromSDS returns an SdsSecretConfig. More fields go to its ConfigSource.
func fromSDS(name string, fields ...string) string {
	return mapping("name: "+name, "sds_config: "+mapping(
		"resource_api_version: V3",
		"api_config_source: {api_type: GRPC, transport_api_version: V3, grpc_services: [{envoy_grpc: {cluster_name: sds}}]}",
		joinNonEmpty(fields)))
}

func staticToken(name, dataSource string) string {
	return fmt.Sprintf("{name: %s, generic_secret: {secret: %s}}", name, dataSource)
}

// injector returns a credential_injector named "inject", for an SdsSecretConfig.
func injector(secret string, genericFields ...string) string {
	return injectorOf("overwrite: true", generic(secret, genericFields...))
}

func generic(secret string, fields ...string) string {
	return extension("generic", "http.injected_credentials.generic.v3.Generic", "credential: "+secret, joinNonEmpty(fields))
}

func injectorOf(fields, source string) string {
	return extension("inject", "filters.http.credential_injector.v3.CredentialInjector", fields, "credential: "+source)
}

func newCA(t *testing.T, name string) *devca.CA { return must(devca.New(name))(t) }

// issue returns a certificate whose common name and DNS name are both name.
func issue(t *testing.T, ca *devca.CA, name string, uris ...string) *devca.Leaf {
	return must(ca.Issue(devca.Subject{CommonName: name, DNSNames: []string{name}, URIs: uris}))(t)
}

func inlineCertificate(leaf *devca.Leaf) string {
	return "tls_certificates: " + list(mapping("certificate_chain: "+inline(leaf.CertPEM), "private_key: "+inline(leaf.KeyPEM)))
}

// serverTLS demands a client certificate unless clients is nil.
func serverTLS(leaf *devca.Leaf, clients *devca.CA) *tls.Config {
	config := &tls.Config{Certificates: []tls.Certificate{leaf.TLS}}
	if clients != nil {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, clients.Pool()
	}
	return config
}

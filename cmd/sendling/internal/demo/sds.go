package demo

import (
	"strconv"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
)

// sdsServer pushes secrets to streams that each ask for one, as the proxy's do.
type sdsServer struct {
	secretv3.UnimplementedSecretDiscoveryServiceServer

	mu      sync.Mutex
	secrets map[string]*tlsv3.Secret
	// changed is closed and replaced at every change.
	changed chan struct{}
}

func newSDSServer() *sdsServer {
	return &sdsServer{secrets: make(map[string]*tlsv3.Secret), changed: make(chan struct{})}
}

func (s *sdsServer) setToken(name, token string) {
	s.set(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_GenericSecret{
		GenericSecret: &tlsv3.GenericSecret{Secret: inline([]byte(token))},
	}})
}

func (s *sdsServer) setCertificate(name string, leaf *devca.Leaf) {
	s.set(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_TlsCertificate{
		TlsCertificate: &tlsv3.TlsCertificate{CertificateChain: inline(leaf.CertPEM), PrivateKey: inline(leaf.KeyPEM)},
	}})
}

func (s *sdsServer) setBundle(name string, ca *devca.CA) {
	s.set(&tlsv3.Secret{Name: name, Type: &tlsv3.Secret_ValidationContext{
		ValidationContext: &tlsv3.CertificateValidationContext{TrustedCa: inline(ca.PEM())},
	}})
}

func inline(data []byte) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: data}}
}

func (s *sdsServer) set(secret *tlsv3.Secret) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.secrets[secret.GetName()] = secret
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *sdsServer) get(name string) (*tlsv3.Secret, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.secrets[name], s.changed
}

// StreamSecrets sends each new value once the one before has been acknowledged.
func (s *sdsServer) StreamSecrets(stream secretv3.SecretDiscoveryService_StreamSecretsServer) error {
	var sent *tlsv3.Secret
	for version := 1; ; version++ {
		req, err := stream.Recv()
		if err != nil || len(req.GetResourceNames()) != 1 {
			return err
		}
		secret, changed := s.get(req.GetResourceNames()[0])
		for ; secret == sent; secret, changed = s.get(req.GetResourceNames()[0]) {
			select {
			case <-changed:
			case <-stream.Context().Done():
				return nil
			}
		}
		packed, err := anypb.New(secret)
		if err != nil {
			return err
		}
		sent = secret
		if err := stream.Send(&discoveryv3.DiscoveryResponse{
			TypeUrl: req.GetTypeUrl(), VersionInfo: strconv.Itoa(version), Nonce: strconv.Itoa(version), Resources: []*anypb.Any{packed},
		}); err != nil {
			return err
		}
	}
}

package istioca

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	securityv1 "istio.io/api/security/v1alpha1"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// renewer is used by one goroutine at a time.
type renewer struct {
	address, host string
	connection    *connection.Connection
	// token may be nil.
	token         *source.Feed
	headers       metadata.MD
	secretHeaders map[string]*source.Feed
	lifetime      time.Duration
	identity      string
	state         stateFolder
	log           *slog.Logger

	// issued is the latest certificate, or nil.
	issued *source.Value
}

// proof is one way to tell the CA who we are. With neither field set, that is left to the
// connection's client certificate.
type proof struct {
	name        string
	token       string
	certificate *tls.Certificate
}

// proofs lists what is valid now. They are tried one at a time, since a certificate that the
// CA no longer trusts would fail the handshake, and so hide a good token.
func (r *renewer) proofs() (valid []proof, lacks []string) {
	if r.token != nil {
		if value, err := r.token.Need(); err == nil {
			valid = append(valid, proof{name: "the token", token: value.Text()})
		} else {
			lacks = append(lacks, err.Error())
		}
	}
	if r.issued != nil && time.Now().Before(r.issued.Expires()) {
		valid = append(valid, proof{name: "the issued certificate", certificate: r.issued.Certificate()})
	} else if r.issued != nil {
		lacks = append(lacks, "the issued certificate expired at "+r.issued.Expires().UTC().Format(time.RFC3339))
	}
	if config, err := r.connection.TLS(r.host); err == nil && config.GetClientCertificate != nil {
		valid = append(valid, proof{name: "the client certificate"})
	} else if err != nil && len(valid) == 0 {
		lacks = append(lacks, err.Error())
	}
	return valid, lacks
}

func (r *renewer) renew(ctx context.Context) (*source.Value, error) {
	proofs, failures := r.proofs()
	if len(proofs) == 0 {
		return nil, errors.New(strings.Join(append(failures, "nothing valid is left to show the CA, so give it a new token"), "; "))
	}
	for _, p := range proofs {
		got, err := r.request(ctx, p)
		var value *source.Value
		if err == nil {
			value, err = got.check(r.identity)
		}
		if err != nil {
			failures = append(failures, fmt.Sprintf("with %s: %v", p.name, err))
			continue
		}
		r.issued = value
		if err := r.state.save(got); err != nil {
			r.log.Warn("cannot store the certificate, so a restart will need a valid token", "error", err.Error())
		}
		r.log.Info("certificate issued", "identity", r.issued.Certificate().Leaf.URIs[0].String(), "expires", r.issued.Expires(), "shown", p.name)
		return r.issued, nil
	}
	return nil, fmt.Errorf("the CA at %s gave no certificate: %s", r.address, strings.Join(failures, "; "))
}

// request has a new key signed.
func (r *renewer) request(ctx context.Context, p proof) (identity, error) {
	key, csr, err := newKeyAndRequest()
	if err != nil {
		return identity{}, err
	}
	config, err := r.connection.TLS(r.host)
	if err != nil {
		return identity{}, err
	}
	if p.certificate != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return p.certificate, nil }
	}
	dial := func(ctx context.Context, address string) (net.Conn, error) {
		return r.connection.Dial(ctx, "tcp", address)
	}
	options := []grpc.DialOption{grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy(), grpc.WithContextDialer(dial)}
	conn, err := grpc.NewClient("passthrough:///"+r.address, options...)
	if err != nil {
		return identity{}, err
	}
	defer conn.Close()

	headers := r.headers.Copy()
	var secrets []string
	for name, feed := range r.secretHeaders {
		value, err := feed.Need()
		if err != nil {
			return identity{}, err
		}
		headers.Set(name, value.Text())
		secrets = append(secrets, value.Text())
	}
	if p.token != "" {
		headers.Set("authorization", "Bearer "+p.token)
	}
	ctx, cancel := context.WithTimeout(metadata.NewOutgoingContext(ctx, headers), r.connection.Timeout())
	defer cancel()
	reply, err := securityv1.NewIstioCertificateServiceClient(conn).CreateCertificate(ctx,
		&securityv1.IstioCertificateRequest{Csr: csr, ValidityDuration: int64(r.lifetime / time.Second)})
	if err != nil {
		return identity{}, r.explain(err, p, secrets)
	}
	chain := reply.GetCertChain()
	if len(chain) < 2 {
		return identity{}, errors.New("the reply does not hold both a certificate and its roots")
	}
	return identity{Key: key, Chain: strings.Join(chain[:len(chain)-1], "\n"), Roots: chain[len(chain)-1]}, nil
}

func (r *renewer) explain(err error, p proof, secrets []string) error {
	const longest = 300
	refusal := status.Convert(err)
	text := refusal.Message()
	for _, secret := range append(secrets, p.token) {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[redacted]")
		}
	}
	if refusal.Code() == codes.Unauthenticated && p.token != "" {
		r.token.Refresh(p.token)
		return fmt.Errorf("%v: %.*q (istiod takes a service account's token for its own audience, by default istio-ca)", refusal.Code(), longest, text)
	}
	return fmt.Errorf("%v: %.*q", refusal.Code(), longest, text)
}

// newKeyAndRequest returns both as PEM. The request names nobody, as the CA goes by who asks.
func newKeyAndRequest() (key, csr string, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		return "", "", err
	}
	csrDER, err := x509.CreateCertificateRequest(rand.Reader, new(x509.CertificateRequest), private)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})),
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csrDER})), err
}

// restore serves the stored certificate until the first renewal.
func (r *renewer) restore(_ context.Context, sink source.Sink) {
	stored, found, err := r.state.load()
	if found {
		r.issued, err = stored.check(r.identity)
	}
	switch {
	case err != nil:
		r.log.Warn("cannot use the stored certificate, so a valid token is needed", "file", r.state.file(), "error", err.Error())
	case found:
		r.log.Info("certificate restored", "file", r.state.file(), "expires", r.issued.Expires())
		sink.Set(r.issued)
	}
}

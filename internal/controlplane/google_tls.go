package controlplane

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc/credentials"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/pemtext"
)

// channelTLS is a compiled SslCredentials. The zero value verifies by the system's roots, and presents nothing.
type channelTLS struct{ roots, chain, key source }

func compileTLS(s compile.Scope, cfg *corev3.GrpcService_GoogleGrpc_SslCredentials) *channelTLS {
	c := &channelTLS{
		roots: compileSource(s, "root_certs", cfg.GetRootCerts()),
		chain: compileSource(s, "cert_chain", cfg.GetCertChain()),
		key:   compileSource(s, "private_key", cfg.GetPrivateKey()),
	}
	if _, err := c.loadRoots(); err != nil {
		failOn(s.Field("root_certs"), err, "give the CA's certificates in PEM, or leave it out for the system's")
	} else if cfg.GetRootCerts().GetSpecifier() != nil && !c.roots.isSet() {
		// A variable that was left empty must not widen the trust to every public CA.
		s.Field("root_certs").Fail("it is empty", "give the CA's certificates in PEM, or leave it out for the system's")
	}
	if c.chain.isSet() != c.key.isSet() {
		s.Fail("only one of cert_chain and private_key is given", "give both, or neither")
	} else if _, err := c.loadCertificate(); err != nil {
		failOn(s.Field("cert_chain"), err, "give a chain in PEM with the leaf first, and that leaf's unencrypted key")
	}
	return c
}

// failOn prefers the fix that ends err, if it has one.
func failOn(s compile.Scope, err error, fix string) {
	if fault, ok := errors.AsType[*pemtext.Fault](err); ok {
		fix = fault.Fix
	}
	s.Fail(strings.TrimSuffix(err.Error(), "; "+fix), fix)
}

// loadRoots returns nil for the system's.
func (c *channelTLS) loadRoots() (*x509.CertPool, error) {
	if !c.roots.isSet() {
		return nil, nil
	}
	data, err := c.roots.read()
	if err != nil {
		return nil, err
	}
	bundle, err := pemtext.ParseRoots(data)
	if err != nil {
		return nil, fmt.Errorf("%s holds no certificate that can be used: %w", c.roots.name, err)
	}
	return certpool.Of(bundle.Certificates), nil
}

// loadCertificate returns an empty one if none is configured.
func (c *channelTLS) loadCertificate() (*tls.Certificate, error) {
	if !c.chain.isSet() {
		return new(tls.Certificate), nil
	}
	chain, err := c.chain.read()
	if err != nil {
		return nil, err
	}
	key, err := c.key.read()
	if err != nil {
		return nil, err
	}
	pair, faults := pemtext.KeyPair(chain, key)
	if len(faults) > 0 {
		where := [...]string{pemtext.Whole: c.chain.name + " and " + c.key.name, pemtext.Chain: c.chain.name, pemtext.Key: c.key.name}
		return nil, fmt.Errorf("%s: %w", where[faults[0].Part], faults[0])
	}
	return pair, nil
}

// load returns what one connection uses, from the files as they are now.
func (c *channelTLS) load(serverName string) (credentials.TransportCredentials, error) {
	roots, err := c.loadRoots()
	if err != nil {
		return nil, err
	}
	certificate, err := c.loadCertificate()
	if err != nil {
		return nil, err
	}
	return verifyingName{serverName: serverName, TransportCredentials: credentials.NewTLS(&tls.Config{
		RootCAs: roots,
		// Unlike Config.Certificates, this presents ours whatever CAs the server lists.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil },
	})}, nil
}

func (c *channelTLS) credentials() (own []ownCredential) {
	if c.roots.isSet() {
		own = append(own, ownCredential{sources: []source{c.roots}, inspect: func() compile.CredentialState {
			_, err := c.loadRoots()
			return compile.CredentialState{Kind: compile.TrustCredential, Held: err == nil}
		}})
	}
	if c.chain.isSet() {
		own = append(own, ownCredential{sources: []source{c.chain, c.key}, inspect: func() compile.CredentialState {
			state := compile.CredentialState{Kind: compile.CertificateCredential}
			if certificate, err := c.loadCertificate(); err == nil {
				state.Held, state.Expires = true, certificate.Leaf.NotAfter
			}
			return state
		}})
	}
	return own
}

// verifyingName lets the name in the server's certificate differ from the calls' authority, which grpc-go does not.
type verifyingName struct {
	credentials.TransportCredentials
	serverName string
}

func (v verifyingName) ClientHandshake(ctx context.Context, _ string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return v.TransportCredentials.ClientHandshake(ctx, v.serverName, conn)
}

func (v verifyingName) Clone() credentials.TransportCredentials { return v }

// reloading reads the files for each handshake, since grpc-go reconnects a shared client by itself.
type reloading struct {
	credentials.TransportCredentials
	tls        *channelTLS
	serverName string
}

func (r reloading) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	current, err := r.tls.load(r.serverName)
	if err != nil {
		return nil, nil, err
	}
	return current.ClientHandshake(ctx, authority, conn)
}

func (r reloading) Clone() credentials.TransportCredentials { return r }

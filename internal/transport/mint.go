package transport

import (
	"crypto/tls"
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mint"
	"github.com/sendling/sendling/internal/secret"
)

// minter makes a certificate for the destination of the tunnel that a connection came through.
type minter struct {
	ca     *secret.Handle[secret.Certificate]
	leaves mint.Cache
}

func compileMinter(s compile.Scope, store *secret.Store, selector *corev3.TypedExtensionConfig) *minter {
	s, cfg := s.Field("typed_config"), new(egressv1.Mint)
	if !compile.Unpack(s, selector.GetTypedConfig(), cfg) {
		return nil
	}
	m := &minter{ca: store.Certificate(s.Field("ca"), cfg.GetCa())}
	m.ca.Vet(s, func(s compile.Scope, update *secret.Certificate) {
		if err := mint.CheckCA(update.TLS().Leaf); err != nil {
			s.Fail(err.Error(), "give a certificate with basicConstraints CA:TRUE and keyUsage keyCertSign")
		}
	})
	return m
}

func (m *minter) certificate(state message.State, serverName string) (*tls.Certificate, error) {
	target, _ := state.Lookup(destination.StateKey)
	to, err := destination.Parse(target, 0)
	if err != nil {
		return nil, &failure{refusedBy: us, reason: "the connection has no destination to make a certificate for; send it through a Gate filter"}
	}
	if serverName != "" && !to.HasServerName(serverName) {
		return nil, &failure{refusedBy: us, reason: fmt.Sprintf("the tunnel leads to %s, and the handshake asks for %q", to, clip(serverName))}
	}
	ca, ok := m.ca.Load()
	if !ok {
		return nil, missingSecret(m.ca.Name())
	}
	leaf, err := m.leaves.Leaf(ca.TLS(), to.Host)
	if err != nil {
		return nil, &failure{refusedBy: us, reason: fmt.Sprintf("cannot make a certificate with %q: %v", m.ca.Name(), err)}
	}
	return leaf, nil
}

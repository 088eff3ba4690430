package traffic

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"maps"
	"sync"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
)

// revocations refuses the peers that a CRL names, and cuts their tunnels. A nil one refuses nobody.
type revocations struct {
	lists *secret.Handle[secret.Trust]

	mu sync.Mutex
	// open has the peer's chain for each tunnel.
	open map[*message.Lifetime][]*x509.Certificate
}

func compileRevocations(s compile.Scope, lists *secret.Handle[secret.Trust]) *revocations {
	judge := func(s compile.Scope, value *secret.Trust) {
		if len(value.CRLs) == 0 {
			s.Fail("the validation context has no revocation list", "give it a crl")
		}
	}
	if value, ok := lists.Load(); ok {
		judge(s, value)
	}
	lists.Vet(s, judge)
	return &revocations{lists: lists, open: make(map[*message.Lifetime][]*x509.Certificate)}
}

// current changes whenever the lists do.
func (r *revocations) current() (lists *secret.Trust) {
	if r != nil {
		lists, _ = r.lists.Load()
	}
	return lists
}

// check verifies no list's signature: lists come from our configuration, and can only refuse.
func (r *revocations) check(chain []*x509.Certificate) error {
	if r == nil {
		return nil
	}
	lists, ok := r.lists.Load()
	if !ok {
		return &failure{report.TLSFailed, fmt.Errorf("the revocation list %q is missing", r.lists.Name())}
	}
	for _, cert := range chain {
		for _, list := range lists.CRLs {
			if !bytes.Equal(list.RawIssuer, cert.RawIssuer) {
				continue
			}
			for _, entry := range list.RevokedCertificateEntries {
				if entry.SerialNumber.Cmp(cert.SerialNumber) == 0 {
					return &failure{report.Revoked, fmt.Errorf("the peer's certificate with serial number %x is revoked", cert.SerialNumber)}
				}
			}
		}
	}
	return nil
}

// admit checks a chain, and cancels life if it is revoked before forget is called.
func (r *revocations) admit(life *message.Lifetime, chain []*x509.Certificate) error {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	r.open[life] = chain
	r.mu.Unlock()
	return r.check(chain)
}

func (r *revocations) forget(life *message.Lifetime) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.open, life)
	}
}

// follow rechecks open tunnels after each update. Losing the lists cuts none.
func (r *revocations) follow(ctx context.Context) {
	for ctx.Err() == nil {
		changed := r.lists.Changed()
		r.mu.Lock()
		open := maps.Clone(r.open)
		r.mu.Unlock()
		for life, chain := range open {
			if err := r.check(chain); flagOf(err, "") == report.Revoked {
				life.Cancel(err)
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

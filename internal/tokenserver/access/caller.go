package access

import (
	"context"
	"errors"
	"time"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/tokenserver/catalog"
	"github.com/sendling/sendling/internal/tokenserver/grant"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

const (
	// MaxNameLength is more than the longest name of a Kubernetes object.
	MaxNameLength = 512
	// Patience is how long a call that wants one answer waits for a source's first.
	Patience = 5 * time.Second
)

// Caller is one stream or call. It is for one goroutine.
type Caller struct {
	door     *Door
	shown    identity.Evidence
	stranger bool

	policy *Policy
	id     identity.Identity
	grants grant.List
	// trusted is the CA bundle as it was at the last verdict.
	trusted *source.Value
}

// Leave gives up the caller's place.
func (c *Caller) Leave() {
	c.door.callers.Add(-1)
	if c.stranger {
		c.door.strangers.Add(-1)
	}
}

// Verify judges the caller by the current policy. A bad credential loses every grant. After
// [identity.ErrUnavailable], the caller is who it was before, if anyone, and may be told of what
// it has lost but must be given nothing on a new policy's word.
func (c *Caller) Verify(ctx context.Context) error {
	for {
		c.policy = c.door.policy.Load()
		if bundle := c.clientCA(); bundle != nil {
			c.trusted, _ = bundle.Load()
		}
		id, err := c.policy.Verifier.Verify(ctx, c.shown, c.id)
		unavailable := errors.Is(err, identity.ErrUnavailable)
		if err == nil {
			c.id = id
		} else if !unavailable {
			c.id = identity.Identity{}
		}
		// That may have taken long enough for a grant to be withdrawn.
		if c.IsSuperseded() && !unavailable {
			continue
		}
		c.grants = c.policy.Grants.To(&c.id)
		if err != nil {
			c.recordBadCredential(id, err)
		}
		return err
	}
}

// Review returns a function, for any goroutine, that asks afresh whether the caller's
// credentials are good. It gives an error only on a word against them.
func (c *Caller) Review() func(context.Context) error {
	verifier := c.policy.Verifier
	return func(ctx context.Context) error {
		id, err := verifier.Verify(ctx, c.shown, identity.Identity{})
		if err == nil || errors.Is(err, identity.ErrUnavailable) {
			return nil
		}
		c.recordBadCredential(id, err)
		return err
	}
}

// Identity returns what has been verified.
func (c *Caller) Identity() identity.Identity { return c.id }

// Superseded is closed when the caller has to be verified under a new policy.
func (c *Caller) Superseded() <-chan struct{} { return c.policy.superseded }

// IsSuperseded reports whether Superseded is closed, or is about to be.
func (c *Caller) IsSuperseded() bool { return c.policy != c.door.policy.Load() }

// WakeOnTrustChange signals wake, which must have a buffer, when the CA bundle that vouches for the caller changes.
func (c *Caller) WakeOnTrustChange(wake chan<- struct{}) (stop func()) {
	bundle := c.clientCA()
	if bundle == nil {
		return func() {}
	}
	stop = bundle.Wake(wake)
	if now, _ := bundle.Load(); now != c.trusted {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
	return stop
}

func (c *Caller) clientCA() *source.Feed {
	if ca := c.policy.Verifier.ClientCAs[c.shown.Listener]; ca != nil && len(c.shown.Chain) > 0 {
		return ca.Bundle
	}
	return nil
}

// Verdict is the answer to a request for one name. Only grants decide it, so it is the same
// for a name that is unknown and one that is forbidden.
type Verdict struct {
	Granted bool

	name, canonical string
	grant           int
}

// Judge authorises one name. It starts nothing.
func (c *Caller) Judge(name string) Verdict {
	canonical, isObject := c.policy.Catalog.Canonical(name)
	position, granted := c.grants.Covers(canonical, isObject)
	return Verdict{Granted: granted, name: name, canonical: canonical, grant: position}
}

// Open returns the secret of a verdict that grants it, which stays fresh until release is called.
func (c *Caller) Open(v Verdict) (entry *catalog.Entry, release func(), err error) {
	if !v.Granted {
		return nil, nil, errors.New("the secret is not granted")
	}
	return c.policy.Catalog.Open(v.name, v.grant)
}

package jwks

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Chain is the filter chain that holds a provider.
type Chain interface {
	// Identity is the same for each version of a chain, and differs among a listener's chains.
	Identity() string
	// Named is true of a waypoint's chains, each of which has its own service's policies. A gateway's
	// have no names, and all have the gateway's policies.
	Named() bool
	// OnRetire runs retired once the chain takes no more connections. It may drain for long after.
	OnRetire(retired func())
}

// Provider says whose keys a set holds, in terms that last from one push to the next. A
// provider's name does not: istiod numbers them afresh.
type Provider struct {
	// Chain is nil for a filter that is discovered on its own.
	Chain  Chain
	Filter string
	Issuer string
	// Policy tells apart a filter's providers for one issuer.
	Policy string
}

// lineage is what the versions of one provider have in common.
type lineage struct{ resource, chain, filter, issuer, policy string }

// inline is one version of a provider's keys in the configuration.
type inline struct {
	source  Source
	chain   Chain
	lineage lineage
	// placeholder is true if the configuration gave only istiod's placeholder.
	placeholder bool
	// twinned is true if another provider in the chain cannot be told from this one.
	twinned bool
}

func (c *Cache) compileInline(s compile.Scope, cfg *corev3.DataSource, p Provider) *Source {
	in := &inline{chain: p.Chain, lineage: lineage{resource: s.Subject(), filter: p.Filter, issuer: p.Issuer, policy: p.Policy}}
	if document, ok := compile.DataSource(s, cfg); ok {
		err := in.source.replace(document, time.Time{})
		if in.placeholder = errors.Is(err, errPlaceholder); err != nil && !in.placeholder {
			s.Fail(err.Error(), keySetFix)
		}
	}
	if p.Chain != nil {
		in.lineage.chain = p.Chain.Identity()
	}
	// A push that is refused never starts, and so neither gives keys nor starts the clock.
	s.OnStart(func() error {
		c.enlist(in)
		stopWarning := c.warn(in)
		leave := sync.OnceFunc(func() {
			stopWarning()
			c.dismiss(in)
		})
		if s.OnRelease(leave); p.Chain != nil {
			p.Chain.OnRetire(leave)
		}
		return nil
	})
	return &in.source
}

// enlist makes in the latest version of its provider. A placeholder takes over the keys of
// the one before, and with them their end if that was a placeholder too.
func (c *Cache) enlist(in *inline) {
	c.mu.Lock()
	defer c.mu.Unlock()
	versions := c.inlines[in.lineage]
	c.inlines[in.lineage] = append(versions, in)
	if len(versions) == 0 {
		if in.placeholder && in.isGatewayWide() {
			in.source.current.Store(c.keysOfOtherChains(in))
		}
		return
	}
	previous := versions[len(versions)-1]
	if in.chain != nil && in.chain == previous.chain {
		in.twinned, previous.twinned = true, true
	}
	if in.placeholder && !previous.twinned {
		in.source.current.Store(c.keptFrom(previous))
	}
}

// keptFrom returns what a placeholder takes over, or nil if from has no keys.
func (c *Cache) keptFrom(from *inline) *snapshot {
	held := from.source.current.Load()
	if held == nil || from.placeholder {
		return held
	}
	return &snapshot{set: held.set, staleAt: time.Now().Add(c.opts.StalenessLimit)}
}

func (in *inline) isGatewayWide() bool { return in.chain != nil && !in.chain.Named() }

// keysOfOtherChains is for a gateway's chain that is new, or whose hosts have changed. It returns the
// same provider's keys in the other chains, with the earliest of their ends, or nil if they disagree.
func (c *Cache) keysOfOtherChains(in *inline) (kept *snapshot) {
	for l, versions := range c.inlines {
		other := versions[len(versions)-1]
		if l.filter != in.lineage.filter || l.issuer != in.lineage.issuer || l.policy != in.lineage.policy || !other.isGatewayWide() {
			continue
		}
		switch held := c.keptFrom(other); {
		case held == nil:
		case other.twinned, kept != nil && kept.set.digest != held.set.digest:
			return nil
		case kept == nil || held.staleAt.Before(kept.staleAt):
			kept = held
		}
	}
	return kept
}

func (c *Cache) dismiss(in *inline) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inlines[in.lineage] = slices.DeleteFunc(c.inlines[in.lineage], func(other *inline) bool { return other == in })
	if len(c.inlines[in.lineage]) == 0 {
		delete(c.inlines, in.lineage)
	}
}

// warn logs and counts a placeholder until stop is called, and again when its keys go stale.
func (c *Cache) warn(in *inline) (stop func()) {
	if !in.placeholder {
		return func() {}
	}
	log := c.opts.Log.With("issuer", in.lineage.issuer, "in", in.lineage.resource)
	scope := c.opts.Stats.Sub("server.jwks_placeholder")
	keeping, refusing := scope.Gauge("keeping"), scope.Gauge("refusing")
	refuse := func() {
		refusing.Add(1)
		log.Warn(in.overview().Err.Error())
	}
	if in.source.Keys(time.Now()) == nil {
		refuse()
		return func() { refusing.Add(-1) }
	}
	o := in.overview()
	keeping.Add(1)
	log.Warn(o.Err.Error(), "until", o.Stale)
	expiry := time.AfterFunc(time.Until(o.Stale), func() {
		keeping.Add(-1)
		refuse()
	})
	return func() {
		if expiry.Stop() {
			keeping.Add(-1)
		} else {
			refusing.Add(-1)
		}
	}
}

func (in *inline) overview() Overview {
	o := in.source.overview("the configuration")
	if !in.placeholder {
		return o
	}
	effect := "the last real keys stay in use"
	if o.Stale.IsZero() {
		effect = "its tokens are refused, since no earlier keys are known to be this policy's"
	} else if len(o.KeyIDs) == 0 {
		effect = "its tokens are refused, since the last real keys have passed the staleness limit"
	}
	o.Source = fmt.Sprintf("issuer %q in %s", in.lineage.issuer, in.lineage.resource)
	o.Err = fmt.Errorf("istiod could not fetch the issuer's keys, and sent a placeholder; %s; check that istiod can reach the jwksUri", effect)
	return o
}

package proxy

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/warmup"
)

// start binds the addresses and sets the fetching going.
func (p *Proxy) start() (err error) {
	p.services.Discovery.Update(func() {
		for _, resource := range p.resources {
			if err = resource.Start(); err != nil {
				err = fmt.Errorf("%s: %w", p.bootstrap.Locate(string(resource.Scope().Path())), err)
				return
			}
		}
		err = p.services.Start()
	})
	if err != nil {
		return err
	}
	if err := p.serveStatusPorts(); err != nil {
		return err
	}
	if p.adminAddress != nil {
		if p.admin, err = serveAdmin(p, *p.adminAddress); err != nil {
			return fmt.Errorf("%s: %w", p.bootstrap.Locate("admin.address"), err)
		}
	}
	p.services.Secrets.Start()
	p.services.KeySets.Start()
	p.services.Discovery.Start()
	return nil
}

// warmUp follows Envoy's order: the bootstrap's clusters and the runtime, then CDS and
// what its clusters need, then LDS and what all listeners need. It fails only if ctx ends.
func (p *Proxy) warmUp(ctx context.Context) error {
	var first []*warmup.Gate
	p.services.Discovery.Update(func() { first = append(p.clusterSet.Gates(), p.runtime.Gates()...) })
	if err := warmup.Wait(ctx, first, false); err != nil {
		return err
	}
	if err := p.discover(ctx, p.cds, p.clusterSet.WaitWarm); err != nil {
		return err
	}
	p.setState(admin.Initializing)
	if err := p.discover(ctx, p.lds, p.listeners.Set().WaitWarm); err != nil {
		return err
	}
	if err := p.awaitGates(ctx, p.gates, p.credentials.GetRequireAllBeforeReady()); err != nil {
		return err
	}
	for _, missing := range p.missing() {
		p.log.Warn("starting without " + missing)
	}
	// Scripts that launch Envoy wait for these words.
	p.log.Info("all dependencies initialized. starting workers")
	p.listeners.Serve()
	p.setState(admin.Live)
	close(p.ready)
	return nil
}

// discover starts CDS or LDS, and waits for its first answer to be warm.
func (p *Proxy) discover(ctx context.Context, subscription *compile.Resource, waitWarm func(context.Context) error) (err error) {
	if p.services.Discovery.Update(func() { err = subscription.Start() }); err != nil {
		return err
	}
	if err := warmup.Wait(ctx, subscription.Gates(), false); err != nil {
		return err
	}
	return waitWarm(ctx)
}

// awaitGates waits for the gates that list returns under the lock. A push may replace the
// resource that is waiting, so it looks again after each.
func (p *Proxy) awaitGates(ctx context.Context, list func() []*warmup.Gate, requireCredentials bool) error {
	for {
		pushed := p.services.Discovery.Changed()
		var gates []*warmup.Gate
		p.services.Discovery.Update(func() { gates = list() })
		untilPush, cancel := context.WithCancel(ctx)
		var watching sync.WaitGroup
		watching.Go(func() {
			defer cancel()
			select {
			case <-pushed:
			case <-untilPush.Done():
			}
		})
		err := warmup.Wait(untilPush, gates, requireCredentials)
		cancel()
		watching.Wait()
		if err == nil || ctx.Err() != nil {
			return err
		}
	}
}

// gates returns what the resources in use wait or waited for. It needs the lock.
func (p *Proxy) gates() []*warmup.Gate {
	return slices.Concat(p.runtime.Gates(), p.facilities.Gates(), p.cds.Gates(), p.clusterSet.Gates(), p.lds.Gates(), p.listeners.Set().Gates())
}

// missing describes what the proxy has asked for and not yet received.
func (p *Proxy) missing() []string {
	var gates []*warmup.Gate
	p.services.Discovery.Update(func() { gates = append(p.gates(), p.discovered.Gates()...) })
	var missing []string
	for _, gate := range gates {
		if !gate.IsOpen() {
			missing = append(missing, gate.String())
		}
	}
	slices.Sort(missing)
	return slices.Compact(missing)
}

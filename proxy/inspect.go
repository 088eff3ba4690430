package proxy

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/xds"
)

// AdminAddr returns the admin port's address, or nil if the bootstrap configures none.
func (p *Proxy) AdminAddr() net.Addr {
	if p.admin == nil {
		return nil
	}
	return p.admin.addr
}

// ListenerAddr returns the address that the named listener is bound to, or nil if no
// listener of that name is in service. One that the bootstrap leaves nameless is called
// listener_0, listener_1 and so on, by its place in the list.
func (p *Proxy) ListenerAddr(name string) net.Addr {
	for _, l := range p.listeners.Bound() {
		if l.Name == name {
			return l.Bound[0]
		}
	}
	return nil
}

// Missing describes, for people to read, each thing that the proxy has asked for and not yet
// received, such as a secret. A proxy that has waited long enough is ready without them.
func (p *Proxy) Missing() []string { return p.missing() }

// Stat returns a counter or a gauge, by its name on the admin port's /stats.
func (p *Proxy) Stat(name string) (value int64, ok bool) {
	p.sampleGauges()
	return p.stats.Value(name)
}

// WaitForVersion waits until the control plane's version of a resource type is serving:
// it has been accepted, the proxy is ready, and no listener, cluster, filter or route is
// still warming.
// If the version is rejected, the error is the message of the NACK.
//
// An empty typeURL stands for every type that is subscribed to, which suits a control
// plane that gives a whole snapshot one version. Delta xDS sends nothing for a type that
// has not changed, so there the type must be one that did. With a delta stream for each
// subscription, the first stream of the type to bring the version stands for them all.
//
// A version is seen only while it is the latest, so wait for one before sending the next.
func (p *Proxy) WaitForVersion(ctx context.Context, typeURL, version string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()

	// The second look is for subscriptions that were made while warming.
	for range 2 {
		if err := p.waitAccepted(ctx, typeURL, version); err != nil {
			return err
		}
		if err := p.waitWarm(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *Proxy) waitAccepted(ctx context.Context, typeURL, version string) error {
	for {
		changed := p.services.Discovery.Changed()
		behind, rejection := progress(p.services.Discovery.Status(), typeURL, version)
		if rejection != nil || len(behind) == 0 {
			return rejection
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fmt.Errorf("version %q has not come (%s): %w", version, strings.Join(behind, "; "), context.Cause(ctx))
		}
	}
}

// progress describes the subscriptions that a version has yet to reach. Once it has reached
// one, those to other servers and to files do not count.
func progress(subscriptions []xds.Status, typeURL, version string) (behind []string, rejection error) {
	subscriptions = slices.DeleteFunc(subscriptions, func(s xds.Status) bool { return typeURL != "" && s.TypeURL != typeURL })
	type sourceAndType struct{ source, typeURL string }
	reached, reachedType := make(map[string]bool), make(map[sourceAndType]bool)
	for _, s := range subscriptions {
		if s.Rejection != nil && s.Rejection.Version == version {
			return nil, s.Rejection.Err
		}
		if s.Accepted && s.Version == version {
			reached[s.Source], reachedType[sourceAndType{s.Source, s.TypeURL}] = true, true
		}
	}
	for _, s := range subscriptions {
		unchanged := s.Incremental && s.Rejection == nil && reachedType[sourceAndType{s.Source, s.TypeURL}]
		current := s.Accepted && (s.Version == version || unchanged)
		if len(reached) == 0 || reached[s.Source] && !current {
			behind = append(behind, fmt.Sprintf("%s %q from %s is at %q", s.TypeURL, s.Names, s.Source, s.Version))
		}
	}
	if len(subscriptions) == 0 {
		behind = []string{"there is no such subscription"}
	}
	return behind, nil
}

func (p *Proxy) waitWarm(ctx context.Context) error {
	var err error
	select {
	case <-p.ready:
		if err = p.clusterSet.WaitWarm(ctx); err == nil {
			err = p.listeners.Set().WaitWarm(ctx)
		}
		if err == nil {
			err = p.awaitGates(ctx, p.discovered.Gates, false)
		}
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("still waiting for %s: %w", strings.Join(p.missing(), "; "), err)
	}
	return nil
}

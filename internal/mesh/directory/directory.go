// Package directory indexes a mesh's workloads and services, and says where connections go.
//
// Connections read it under a read lock of its own, which is never held across a wait. An
// update costs as much as the resources in it, whatever the size of the mesh.
package directory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Self says which workload is ours.
type Self struct {
	Namespace, Name, ServiceAccount string
	// Node is not compared if it is empty.
	Node string
	// Network and Addresses are where to ask for it, when resources come on demand.
	Network   string
	Addresses []netip.Addr
}

// Names returns what to ask a control plane for, to be sent the workload.
func (s Self) Names() (names []string) {
	for _, ip := range s.Addresses {
		names = append(names, at(s.Network, ip).String())
	}
	return names
}

func (s Self) is(w *Workload) bool {
	return w.Name == s.Name && w.Namespace == s.Namespace && w.ServiceAccount == s.ServiceAccount && (s.Node == "" || w.Node == s.Node)
}

// Options configure a [Directory].
type Options struct {
	Self Self
	// ClusterDomain is cluster.local if empty.
	ClusterDomain string
	// HBONEPort is where peers take tunnels. Zero is 15008.
	HBONEPort uint16
	// OwnPorts are the proxy's, which no inbound tunnel may lead to.
	OwnPorts []uint16
	// Resolve looks up names outside the mesh. Without it, routes to them fail.
	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	// Fetch asks for a resource that is not held, and returns once the answer is applied.
	// It is nil if the whole mesh is sent unasked.
	Fetch func(ctx context.Context, name string) error
	// OnSelf is told of our workload, or nil, before any reader is. It must not call Apply.
	OnSelf func(*Workload)
}

// Directory is what is known of the mesh's addresses. It is safe for concurrent use.
type Directory struct {
	opts Options
	// applying orders updates, which do most of their work outside mu.
	applying sync.Mutex

	mu sync.RWMutex
	index
	self        *Workload
	selfChanged chan struct{}
}

// New returns an empty directory.
func New(opts Options) *Directory {
	opts.ClusterDomain = strings.ToLower(strings.Trim(cmp.Or(opts.ClusterDomain, "cluster.local"), "."))
	opts.HBONEPort = cmp.Or(opts.HBONEPort, 15008)
	return &Directory{opts: opts, index: newIndex(opts.Self), selfChanged: make(chan struct{})}
}

// Change is a new version of a resource.
type Change struct {
	Name string
	// Address is kept, and must not be changed.
	Address *workloadpb.Address
	// Err is why the resource could not be decoded.
	Err error
}

// entry is a compiled change, with one of workload, service and err.
type entry struct {
	workload *Workload
	service  *Service
	err      error
}

func (c Change) compile() (e entry) {
	switch {
	case c.Err != nil:
		e.err = c.Err
	case c.Address.GetType() == nil:
		e.err = errors.New("it is neither a workload nor a service; send one of them")
	case c.Name == "" || c.Name != c.Address.ResourceName():
		e.err = fmt.Errorf("its content is that of %q; name a workload by its uid, and a service namespace/hostname", c.Address.ResourceName())
	case c.Address.GetService() != nil:
		e.service, e.err = newService(c.Address.GetService())
	default:
		e.workload, e.err = newWorkload(c.Address.GetWorkload())
	}
	return e
}

// Apply makes an update visible at once, and returns an error for each change that it
// rejects. Such a resource keeps its last good version, and its addresses get no plaintext.
func (d *Directory) Apply(changes []Change, removed []string) (rejections []error) {
	d.applying.Lock()
	defer d.applying.Unlock()
	entries := make([]entry, len(changes))
	for i, change := range changes {
		if entries[i] = change.compile(); entries[i].err != nil {
			rejections = append(rejections, fmt.Errorf("address %q: %w", change.Name, entries[i].err))
		}
	}
	d.mu.Lock()
	d.sweep()
	for _, name := range removed {
		d.remove(name)
	}
	for i, e := range entries {
		if e.err != nil {
			d.reject(changes[i].Name, changes[i].Address)
		} else {
			d.put(changes[i].Name, e)
		}
	}
	self := mostCredible(d.candidates)
	d.mu.Unlock()
	if self != d.self {
		d.publish(self)
	}
	return rejections
}

func (d *Directory) publish(self *Workload) {
	if d.opts.OnSelf != nil {
		d.opts.OnSelf(self)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	close(d.selfChanged)
	d.self, d.selfChanged = self, make(chan struct{})
}

// Self returns our workload or nil, and a channel that is closed when that next changes.
func (d *Directory) Self() (self *Workload, changed <-chan struct{}) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.self, d.selfChanged
}

// AwaitSelf returns our workload, waiting for it until ctx ends.
func (d *Directory) AwaitSelf(ctx context.Context) (*Workload, error) {
	for {
		self, changed := d.Self()
		if self != nil {
			return self, nil
		}
		var again <-chan time.Time
		if d.opts.Fetch != nil {
			// istiod does not tell of a workload that appears at an address once asked for.
			again = time.After(time.Second)
			for _, name := range d.opts.Self.Names() {
				_ = d.opts.Fetch(ctx, name) // It is tried again.
			}
		}
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
			s := d.opts.Self
			return nil, fmt.Errorf("the control plane has sent no workload %s/%s with service account %q (node %q); check that it exists: %w",
				s.Namespace, s.Name, s.ServiceAccount, s.Node, ctx.Err())
		}
	}
}

// Source returns the workload at a peer's address on our network, or nil. An address
// proves no identity, so this is for labels.
func (d *Directory) Source(ctx context.Context, self *Workload, ip netip.Addr) *Workload {
	p := at(self.Network, ip)
	if d.learnPlace(ctx, p) != nil {
		return nil
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	return mostCredible(d.workloadsAt[p])
}

// Size returns how many resources are held.
func (d *Directory) Size() (workloads, services int) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return len(d.workloads), len(d.services)
}

func at(network string, ip netip.Addr) place { return place{network, ip.Unmap().WithZone("")} }

// learn fetches a name on demand unless held, which runs under the lock, finds it.
func (d *Directory) learn(ctx context.Context, name func() string, held func() bool) error {
	if d.opts.Fetch == nil {
		return nil
	}
	d.mu.RLock()
	found := held()
	d.mu.RUnlock()
	if found {
		return nil
	}
	if err := d.opts.Fetch(ctx, name()); err != nil {
		return fmt.Errorf("cannot tell what %s is: %w", name(), err)
	}
	return nil
}

func (d *Directory) learnPlace(ctx context.Context, p place) error {
	return d.learn(ctx, p.String, func() bool { return len(d.workloadsAt[p])+len(d.servicesAt[p]) > 0 })
}

func (d *Directory) learnGateway(ctx context.Context, g *gateway) error {
	if g.name == "" {
		return d.learnPlace(ctx, g.address)
	}
	return d.learn(ctx, g.String, func() bool { return d.services[g.name] != nil || len(d.workloadsNamed[g.name]) > 0 })
}

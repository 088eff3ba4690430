package controlplane

import (
	"slices"
	"sync"
)

// demands are the names of the credentials that sessions are waiting for. The zero value has none.
type demands struct {
	mu     sync.Mutex
	names  map[*Session][]string
	raised chan struct{}
	// clusters lead to servers. No session begins on one while it warms, so what it lacks counts too.
	clusters map[string]bool
}

func (d *demands) addCluster(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.clusters == nil {
		d.clusters = make(map[string]bool)
	}
	d.clusters[name] = true
}

// set replaces what a session is waiting for.
func (d *demands) set(s *Session, names []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(names) == 0 {
		delete(d.names, s)
		return
	}
	if d.names == nil {
		d.names = make(map[*Session][]string)
	}
	d.names[s] = names
	if d.raised != nil {
		close(d.raised)
		d.raised = nil
	}
}

// check reports whether another session, or its cluster, is waiting for a secret that supplier brings.
// If none is, raised is closed when that may have changed.
func (d *demands) check(supplier *Session, clusters Clusters) (wanted bool, raised <-chan struct{}) {
	if len(supplier.supplies) == 0 {
		return false, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for s, names := range d.names {
		if s != supplier && slices.ContainsFunc(names, func(name string) bool { return slices.Contains(supplier.supplies, name) }) {
			return true, nil
		}
	}
	for cluster := range d.clusters {
		for _, c := range clusters.Credentials(cluster) {
			if slices.Contains(supplier.supplies, c.Name()) && !c.State().Held {
				return true, nil
			}
		}
	}
	if d.raised == nil {
		d.raised = make(chan struct{})
	}
	return false, d.raised
}

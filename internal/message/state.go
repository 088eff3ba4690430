package message

import (
	"slices"
	"sync/atomic"
)

// State is Envoy's filter state: text that one filter leaves for a later one, by key.
// It is never changed in place, so copies may share it. The zero value is empty.
type State []StateEntry

// TCPProxyClusterKey names a cluster that takes the place of a TCP proxy's own.
const TCPProxyClusterKey = "envoy.tcp_proxy.cluster"

// StateEntry is one value of a [State].
type StateEntry struct {
	Key, Value string
	Sharing    Sharing
	// ReadOnly keeps later filters from replacing the entry.
	ReadOnly bool
	// Secret marks a value that was made from a credential, and so is never logged.
	Secret bool
}

// Sharing says how far an entry follows its request into internal listeners.
type Sharing uint8

const (
	// NotShared stays with the request or connection.
	NotShared Sharing = iota
	// SharedOnce reaches the next internal listener and no further.
	SharedOnce
	// SharedTransitively reaches every internal listener on the way.
	SharedTransitively
)

// Lookup returns the value of key.
func (s State) Lookup(key string) (string, bool) {
	for _, entry := range s {
		if entry.Key == key {
			return entry.Value, true
		}
	}
	return "", false
}

// With returns s with entry in place of any other of its key.
func (s State) With(entry StateEntry) State {
	others := slices.DeleteFunc(slices.Clone(s), func(old StateEntry) bool { return old.Key == entry.Key })
	return append(others, entry)
}

// Shared returns what an internal listener is given of s.
func (s State) Shared() (shared State) {
	for _, entry := range s {
		switch entry.Sharing {
		case SharedOnce:
			entry.Sharing = NotShared
			fallthrough
		case SharedTransitively:
			shared = append(shared, entry)
		}
	}
	return shared
}

// LateState is the filter state of a connection to an upstream, which may be learnt while
// the connection is in use. It is safe for concurrent use.
type LateState struct{ state atomic.Pointer[State] }

// Load returns what is known by now. l may be nil.
func (l *LateState) Load() State {
	if l != nil {
		if state := l.state.Load(); state != nil {
			return *state
		}
	}
	return nil
}

// Set puts entry in place of any other of its key.
func (l *LateState) Set(entry StateEntry) {
	for {
		var state State
		old := l.state.Load()
		if old != nil {
			state = *old
		}
		if l.state.CompareAndSwap(old, new(state.With(entry))) {
			return
		}
	}
}

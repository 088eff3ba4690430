package message

import "slices"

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

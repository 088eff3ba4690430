package peer

import "github.com/sendling/sendling/internal/message"

// The keys of filter state that hold a [Text].
const (
	DownstreamKey = "downstream_peer"
	UpstreamKey   = "upstream_peer"
)

// Downstream returns the client of a request or connection that has this state. It is empty if unknown.
func Downstream(state message.State) Text {
	text, _ := state.Lookup(DownstreamKey)
	return Text(text)
}

// Upstream returns the server of a request or proxied connection, which is empty if unknown. A request has one
// when the response has passed the peer metadata filter, and a connection by its upstream's first byte.
func Upstream(info *message.Info) Text {
	text, ok := info.State.Lookup(UpstreamKey)
	if !ok {
		text, _ = info.Upstream.State.Load().Lookup(UpstreamKey)
	}
	return Text(text)
}

// KeyOf returns the key that holds the peer which Istio keeps under key, and false if key holds no peer.
// Istio keeps each peer twice, the second time for format strings.
func KeyOf(key string) (string, bool) {
	switch key {
	case DownstreamKey, DownstreamKey + "_obj":
		return DownstreamKey, true
	case UpstreamKey, UpstreamKey + "_obj":
		return UpstreamKey, true
	}
	return "", false
}

// Record returns state with t under key, unless t is empty or an earlier filter has named that peer.
func (t Text) Record(state message.State, key string, sharing message.Sharing) message.State {
	if _, named := state.Lookup(key); named || t == "" {
		return state
	}
	return state.With(message.StateEntry{Key: key, Value: string(t), Sharing: sharing})
}

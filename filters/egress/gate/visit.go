package gate

import (
	"slices"
	"strconv"
	"time"

	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
)

// The filter state by which a tunnel's requests learn more of its caller.
const (
	clientKey  = "sendling.client"
	expiresKey = "sendling.caller_expires"
)

// visit is what the gate has learnt of one request. It holds nothing that the request's codec reuses.
type visit struct {
	start time.Time
	// method and path are as the client sent them, so no injected parameter is in path.
	method, path string
	client       string
	caller       caller
	// to is zero until it is settled, and scheme is empty for CONNECT.
	to     destination.Destination
	scheme string
	entry  entry
	rule   string
}

func newVisit(req *message.Request) visit {
	v := visit{start: req.Info.Start, method: req.Method}
	v.path, _ = req.SplitPath()
	if conn := req.Info.Conn; conn != nil && conn.RemoteAddr() != nil {
		v.client = conn.RemoteAddr().String()
	}
	return v
}

// addTo returns state with what routes, clusters and an intercepting listener need of v.
func (v *visit) addTo(state message.State, sharing message.Sharing) message.State {
	var expires string
	if !v.caller.expires.IsZero() {
		expires = strconv.FormatInt(v.caller.expires.UnixMilli(), 10)
	}
	own := message.State{
		{Key: destination.StateKey, Value: v.to.String()},
		{Key: destination.CallerKey, Value: v.caller.name},
		{Key: destination.SchemeKey, Value: v.scheme},
		{Key: destination.HostKey, Value: v.to.Host},
		{Key: destination.PortKey, Value: strconv.Itoa(int(v.to.Port))},
		{Key: clientKey, Value: v.client},
		{Key: expiresKey, Value: expires},
	}
	for i := range own {
		own[i].Sharing, own[i].ReadOnly = sharing, true
	}
	for _, old := range state {
		if !slices.ContainsFunc(own, func(e message.StateEntry) bool { return e.Key == old.Key }) {
			own = append(own, old)
		}
	}
	return own
}

// inherit takes what [visit.addTo] left for a tunnel. It reports false if there is no destination.
func (v *visit) inherit(state message.State) bool {
	v.caller.name, _ = state.Lookup(destination.CallerKey)
	if client, ok := state.Lookup(clientKey); ok {
		v.client = client
	}
	if text, _ := state.Lookup(expiresKey); text != "" {
		// What is no number has expired.
		milliseconds, _ := strconv.ParseInt(text, 10, 64)
		v.caller.expires = time.UnixMilli(milliseconds)
	}
	target, _ := state.Lookup(destination.StateKey)
	var err error
	v.to, err = destination.Parse(target, 0)
	return err == nil
}

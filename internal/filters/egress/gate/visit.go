package gate

import (
	"net"
	"slices"
	"strconv"
	"strings"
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
	// peer is the client's address until that is needed as text, or is inherited.
	peer   net.Addr
	client string
	caller caller
	// to is zero until it is settled, and scheme is empty for CONNECT.
	to     destination.Destination
	scheme string
	// spelt is text that may spell to: the tunnel's, or the last that [visit.target] made.
	spelt string
	entry entry
	rule  string
}

func newVisit(req *message.Request) visit {
	v := visit{start: req.Info.Start, method: req.Method}
	v.path, _ = req.SplitPath()
	if conn := req.Info.Conn; conn != nil {
		v.peer = conn.RemoteAddr()
	}
	return v
}

func (v *visit) clientAddress() string {
	if v.peer != nil {
		v.client, v.peer = v.peer.String(), nil
	}
	return v.client
}

// target is [destination.Destination.String], without making the text for each request of a tunnel.
func (v *visit) target() string {
	if !v.to.IsSpelt(v.spelt) {
		v.spelt = v.to.String()
	}
	return v.spelt
}

// authority is target without the scheme's default port.
func (v *visit) authority() string {
	if port := destination.DefaultPort(v.scheme); v.scheme != "" && v.to.Port == port {
		return v.to.Authority(port)
	}
	return v.target()
}

// addTo returns state with what routes, clusters and an intercepting listener need of v.
func (v *visit) addTo(state message.State, sharing message.Sharing) message.State {
	var expires string
	if !v.caller.expires.IsZero() {
		expires = strconv.FormatInt(v.caller.expires.UnixMilli(), 10)
	}
	target := v.target()
	own := message.State{
		{Key: destination.StateKey, Value: target},
		{Key: destination.CallerKey, Value: v.caller.name},
		{Key: destination.SchemeKey, Value: v.scheme},
		{Key: destination.HostKey, Value: v.to.Host},
		{Key: destination.PortKey, Value: target[strings.LastIndexByte(target, ':')+1:]},
		{Key: clientKey, Value: v.clientAddress()},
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
		v.client, v.peer = client, nil
	}
	if text, _ := state.Lookup(expiresKey); text != "" {
		// What is no number has expired.
		milliseconds, _ := strconv.ParseInt(text, 10, 64)
		v.caller.expires = time.UnixMilli(milliseconds)
	}
	v.spelt, _ = state.Lookup(destination.StateKey)
	var err error
	v.to, err = destination.Parse(v.spelt, 0)
	return err == nil
}

package cluster

import (
	"fmt"
	"net"
	"slices"
	"testing"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// relayedListeners stand in for the internal listener "inner" with a server on loopback.
type relayedListeners struct {
	server    net.Addr
	handovers chan extension.Handover
}

func (l *relayedListeners) Connect(name string, with extension.Handover) (net.Conn, error) {
	if name != "inner" {
		return nil, fmt.Errorf("there is no internal listener named %q", name)
	}
	l.handovers <- with
	return net.Dial("tcp", l.server.String())
}

func relayInternal(r *rig) <-chan extension.Handover {
	listeners := &relayedListeners{server: startServer(r.t), handovers: make(chan extension.Handover, 16)}
	r.ctx.Internal = listeners
	return listeners.handovers
}

func innerEndpoint(fields string) string {
	return `endpoints { lb_endpoints { endpoint { address { envoy_internal_address { server_listener_name: "inner" endpoint_id: "7" } } } ` + fields + "}}"
}

func passing(sources string) string {
	return ` transport_socket { name: "internal" typed_config {
		[type.googleapis.com/envoy.extensions.transport_sockets.internal_upstream.v3.InternalUpstreamTransport] {` + sources + plaintext + "}}} "
}

func TestInternalConnectionsServeOneCallerEach(t *testing.T) {
	r := newRig(t)
	handovers := relayInternal(r)
	r.compile(passing("") + "load_assignment {" + innerEndpoint("") + "}").start()
	as := func(principal string, sharing message.Sharing) message.State {
		return message.State{{Key: "principal", Value: principal, Sharing: sharing}}
	}
	for i, tt := range []struct {
		state message.State
		hops  int
		fresh bool
	}{
		{as("alice", message.SharedOnce), 0, true},
		{as("bob", message.SharedOnce), 0, true},
		{as("alice", message.SharedOnce), 0, false},
		{as("alice", message.SharedTransitively), 0, true},
		{as("alice", message.SharedOnce), 1, true},
		{message.State{{Key: "principal", Value: "alice", Sharing: message.SharedOnce, Secret: true}}, 0, true},
		{message.State{{Key: "principal", Value: "alice", Sharing: message.SharedOnce, ReadOnly: true}}, 0, true},
		{nil, 0, true},
		{as("alice", message.NotShared), 0, false},
	} {
		req := r.request("/")
		req.Info.State, req.Info.Conn = tt.state, &message.Conn{Hops: tt.hops}
		_, err := r.send(req)
		check(t, err)
		r.eventually("the connection is idle", func() bool { return r.stat("upstream_rq_active") == 0 })
		if fresh := len(handovers) > 0; fresh != tt.fresh || req.Info.Upstream.Host != "envoy://inner/7" {
			t.Fatalf("request %d went to %s, and had a new connection: %t", i, req.Info.Upstream.Host, fresh)
		}
		if tt.fresh {
			if got := <-handovers; got.Hops != tt.hops || !slices.Equal(got.State, tt.state.Shared()) {
				t.Errorf("request %d handed over %+v", i, got)
			}
		}
	}
}

func TestOnlyInternalUpstreamPassesState(t *testing.T) {
	r := newRig(t)
	handovers := relayInternal(r)
	r.compile("load_assignment {" + innerEndpoint("") + "}").start()
	state := message.State{{Key: "principal", Value: "alice", Sharing: message.SharedOnce}}
	conn, err := r.cluster.Dial(t.Context(), &message.Info{Conn: &message.Conn{Hops: 2, State: state}}, extension.Selection{})
	check(t, err)
	conn.Close()
	if got := <-handovers; got.Hops != 2 || got.State != nil {
		t.Errorf("handed over %+v, want the hops alone", got)
	}
}

func TestPassedMetadataFollowsTheAssignment(t *testing.T) {
	r := newDiscoveryRig(t)
	handovers := relayInternal(r)
	r.pushEDS(withMetadata("own", label("of", "cluster")) + passing(`
		passthrough_metadata { kind { host {} } name: "dst" } passthrough_metadata { kind { cluster {} } name: "own" }
		passthrough_metadata { kind { host {} } name: "own" }`))
	for _, local := range []string{"first", "second"} {
		check(t, r.tryAssign(innerEndpoint(withMetadata("dst", label("local", local)))))
		r.get("/")
		if len(handovers) != 1 {
			t.Fatalf("%d new connections for the %s metadata", len(handovers), local)
		}
		got := (<-handovers).Metadata
		if len(got) != 2 || got["dst"].AsMap()["local"] != local || got["own"].AsMap()["of"] != "cluster" {
			t.Errorf("handed over %v", got)
		}
	}
}

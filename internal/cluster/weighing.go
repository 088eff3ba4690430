package cluster

import (
	"cmp"
	"context"
	"net"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/transport"
)

// weighing gives a cluster's endpoints the weights that their load reports call for.
type weighing struct {
	policy *orca.Policy
	ctx    context.Context
	tasks  tasks.Group
}

// compileWeighing returns nil unless the policy goes by load reports. It works from s's start to its release.
func (m *membership) compileWeighing(s compile.Scope) *weighing {
	if m.options.Reports == nil {
		return nil
	}
	ctx, stop := context.WithCancel(context.Background())
	w := &weighing{policy: m.options.Reports, ctx: ctx}
	w.tasks.Spawn(ctx, func(ctx context.Context) {
		for backoff.Sleep(ctx, w.policy.UpdateEvery) == nil {
			m.reweigh()
		}
	})
	s.OnStart(func() error {
		w.tasks.Start()
		return nil
	})
	s.OnRelease(func() {
		stop()
		w.tasks.Close()
	})
	return w
}

// watch does nothing if w is nil.
func (w *weighing) watch(e *endpoint) {
	if w == nil {
		return
	}
	if e.scale = w.policy.NewScale(); w.policy.Stream == nil {
		return
	}
	var ctx context.Context
	ctx, e.stopReports = context.WithCancel(w.ctx)
	source := e.reportSource(w.policy.Stream)
	w.tasks.Spawn(ctx, func(ctx context.Context) { e.scale.Follow(ctx, source) })
}

func (e *endpoint) reportSource(settings *orca.StreamSettings) orca.Source {
	c, socket := e.cluster, e.socket
	if settings.SocketLabels != nil {
		socket = c.sockets.match(settings.SocketLabels, nil)
	}
	addresses := func() (all []net.Addr) {
		for _, address := range e.location.Load().addresses {
			if tcp, ok := address.(*net.TCPAddr); ok && settings.Port != 0 {
				address = &net.TCPAddr{IP: tcp.IP, Zone: tcp.Zone, Port: int(settings.Port)}
			}
			all = append(all, address)
		}
		return all
	}
	authority := cmp.Or(settings.Authority, e.hostname, addresses()[0].String())
	if !httpguts.ValidHostHeader(authority) {
		authority = "localhost"
	}
	return orca.Source{
		Scheme: socket.scheme(), Authority: authority, Log: c.connector.log.With("upstream", e.location.Load().text),
		Connect: func(ctx context.Context, owner codec.ConnOwner) (codec.ClientConn, error) {
			names := transport.Target{Hostname: e.hostname, ALPN: alpnFor(pool.HTTP2), OverrideALPN: true}
			conn, _, err := e.connect(ctx, course{socket: socket, proxy: e.proxy, addresses: addresses(), names: names, handover: e.handover(pool.Key{})})
			if err != nil {
				return nil, err
			}
			return c.http.newClient(conn, true, owner), nil
		},
	}
}

func (m *membership) reweigh() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.weigh() {
		m.publish()
	}
}

// weigh needs the lock, as currentWeight does.
func (m *membership) weigh() (changed bool) {
	levels := make(map[uint32][]*endpoint)
	for _, e := range m.endpoints {
		levels[e.priority] = append(levels[e.priority], e)
	}
	for _, endpoints := range levels {
		scales := make([]*orca.Scale, len(endpoints))
		for i, e := range endpoints {
			scales[i] = e.scale
		}
		for i, weight := range orca.Weights(scales) {
			changed = changed || endpoints[i].reportedWeight != weight
			endpoints[i].reportedWeight = weight
		}
	}
	return changed
}

func (e *endpoint) currentWeight() uint32 { return cmp.Or(e.reportedWeight, e.weight) }

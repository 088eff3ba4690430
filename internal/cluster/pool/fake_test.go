package pool

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const dialTime = time.Second

// rig is a pool whose dials take dialTime, and whose requests last until they are told.
type rig struct {
	*Pool
	t     *testing.T
	store stats.Store

	// The script, which a test sets before it sends.
	http2     bool
	capacity  int
	dialError func(nth int) error
	onOpen    func(*fakeConn)

	mu    sync.Mutex
	dials int
	conns []*fakeConn
}

// run also checks that closing the group leaves nothing counted.
func run(t *testing.T, breakers string, test func(r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, capacity: 1}
		r.Pool = New(&Config{
			Group:          NewGroup(),
			Breakers:       newBreakers(t, breakers, r.store.Root()),
			Stats:          NewStats(r.store.Root()),
			NewClient:      r.newClient,
			StreamsPerConn: 100,
		}, r.fakeDial)
		test(r)
		r.cfg.Group.Close()
		synctest.Wait()
		for _, name := range []string{"upstream_cx_active", "upstream_rq_active", "upstream_rq_pending_active"} {
			if got := r.store.Root().Gauge(name).Value(); got != 0 {
				t.Errorf("%s = %d at the end", name, got)
			}
		}
		if r.Load() != 0 || len(r.lanes) != 0 {
			t.Errorf("load = %d with %d lanes at the end", r.Load(), len(r.lanes))
		}
	})
}

func (r *rig) fakeDial(ctx context.Context, _ Key) (net.Conn, bool, error) {
	r.mu.Lock()
	r.dials++
	nth := r.dials
	r.mu.Unlock()
	select {
	case <-time.After(dialTime):
	case <-ctx.Done():
		return nil, false, context.Cause(ctx)
	}
	if r.dialError != nil {
		if err := r.dialError(nth); err != nil {
			return nil, false, err
		}
	}
	conn, _ := net.Pipe()
	return conn, r.http2, nil
}

func (r *rig) newClient(_ net.Conn, _ bool, owner codec.ConnOwner) codec.ClientConn {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := &fakeConn{owner: owner, id: len(r.conns), capacity: r.capacity, aborted: make(chan struct{})}
	r.conns = append(r.conns, c)
	if r.onOpen != nil {
		r.onOpen(c)
	}
	return c
}

// settle lets one round of dials end.
func (r *rig) settle() {
	time.Sleep(dialTime)
	synctest.Wait()
}

func (r *rig) want(what string, got, want int) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s = %d, want %d", what, got, want)
	}
}

func (r *rig) wantCount(name string, want int) {
	r.t.Helper()
	r.want(name, int(r.store.Root().Counter(name).Value()), want)
}

func (r *rig) wantOpen(want int) {
	r.t.Helper()
	r.want("open connections", int(r.store.Root().Gauge("upstream_cx_active").Value()), want)
}

// call is a request in progress. It is its own endpoint, which is how a fakeConn finds it.
type call struct {
	message.Handler
	req    *message.Request
	result chan error

	carrier atomic.Pointer[fakeConn]
	done    bool
	err     error
}

func (r *rig) send(key Key) *call { return r.sendBody(key, nil) }

func (r *rig) sendBody(key Key, body message.Body) *call {
	c := &call{req: new(message.Request), result: make(chan error)}
	c.req.Reset()
	c.req.Endpoint, c.req.Body = c, body
	go func() {
		_, c.err = r.RoundTrip(c.req, key)
		c.done = true
	}()
	synctest.Wait()
	return c
}

func (r *rig) sendMany(n int, key Key) (calls []*call) {
	for range n {
		calls = append(calls, r.send(key))
	}
	return calls
}

// conn returns the id of the latest connection that carried the request, or -1.
func (c *call) conn() int {
	if carrier := c.carrier.Load(); carrier != nil {
		return carrier.id
	}
	return -1
}

func (c *call) finish(err error) {
	c.result <- err
	synctest.Wait()
}

type fakeConn struct {
	owner   codec.ConnOwner
	id      int
	aborted chan struct{}

	mu               sync.Mutex
	capacity, active int
	draining, closed bool
}

func (c *fakeConn) Reserve() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draining || c.active >= c.capacity {
		return false
	}
	c.active++
	return true
}

func (c *fakeConn) RoundTrip(req *message.Request) (resp *message.Response, err error) {
	call := req.Endpoint.(*call)
	call.carrier.Store(c)
	select {
	case err = <-call.result:
	case <-c.aborted:
		err = &message.UpstreamError{Reason: message.ConnectionTerminated}
	}
	c.mu.Lock()
	c.active--
	c.mu.Unlock()
	c.owner.StreamEnded()
	c.closeIfDrained(false)
	if err != nil {
		return nil, err
	}
	return message.NewResponse(200), nil
}

func (c *fakeConn) Drain() { c.closeIfDrained(true) }

func (c *fakeConn) Close() {
	close(c.aborted)
	c.Drain()
}

func (c *fakeConn) closeIfDrained(drain bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draining = c.draining || drain; c.draining && c.active == 0 && !c.closed {
		c.closed = true
		go c.owner.Closed(io.EOF)
	}
}

func newBreakers(t *testing.T, text string, scope stats.Scope) breaker.Set {
	set := breaker.NewSet()
	set.Apply(breaker.Compile(compiletest.NewResource(t).Scope(), compiletest.Parse(t, &clusterv3.CircuitBreakers{}, text)), scope)
	return set
}

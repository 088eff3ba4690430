//go:build !race

package manager

import (
	"testing"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestCleaningHeadersDoesNotAllocate(t *testing.T) {
	req := newRequest()
	allocations := testing.AllocsPerRun(10, func() {
		req.Header.Add("connection", "x-hop")
		req.Header.Add("x-hop", "1")
		req.Header.Add("x-envoy-internal", "true")
		dropHopByHop(&req.Header, false)
		dropPrivileged(req, true, nil)
	})
	if allocations != 0 || req.Header.Len() != 0 {
		t.Errorf("%v allocations left %q", allocations, describe(&req.Header))
	}
}

func TestWhatIsNotConfiguredDoesNotAllocate(t *testing.T) {
	var store stats.Store
	resp := message.NewResponse(200)
	c := &connection{conn: &message.Conn{}, Manager: &Manager{
		outbound: compileResponseRules(&hcmv3.HttpConnectionManager{}), routes: &route.Table{},
		stats: newManagerStats(store.Root(), store.Root().Sub("listener")),
		chain: message.HandlerFunc(func(*message.Request) (*message.Response, error) { return resp, nil }),
	}}
	req := newRequest()
	allocations := testing.AllocsPerRun(100, func() {
		req.Reset()
		resp.Header.Reset()
		req.Method, req.Authority, req.Path = "GET", "a", "/"
		got, err := c.RoundTrip(req)
		c.Finish(req, got, err)
	})
	if allocations != 0 || !resp.Header.Has("server") {
		t.Errorf("%v allocations gave %q", allocations, describe(&resp.Header))
	}
}

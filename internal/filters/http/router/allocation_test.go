//go:build !race

package router_test

import (
	"testing"
	"testing/synctest"

	"github.com/sendling/sendling/internal/message"
)

func TestPlainRequestAllocatesNothing(t *testing.T) {
	// On a real clock, a stalled machine could make the service time long enough to need a string.
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, config{
			host: `request_headers_to_add { header { key: "a" value: "1" } } response_headers_to_add { header { key: "b" value: "2" } }
				routes { match { prefix: "/" headers { name: "a" } } route { cluster: "other" } }
				routes { match { prefix: "/" query_parameters { name: "a" } } route { cluster: "other" } }`,
			route: `route { weighted_clusters { clusters { name: "c" weight { value: 1 } } clusters { name: "c" weight { value: 2 } } } }`,
		}, answer(200))
		var req message.Request
		defer req.Cancel(message.ErrExchangeOver)
		allocations := testing.AllocsPerRun(100, func() {
			req.Reset()
			req.Method, req.Authority, req.Path = "GET", "Example.TEST", "/path?q=1"
			req.Info.Route = f.table.Match(&req)
			resp, err := f.chain.RoundTrip(&req)
			if err != nil || resp.Status != 200 {
				t.Fatalf("got %v, %v", resp, err)
			}
			resp.Close()
		})
		if allocations != 0 {
			t.Errorf("allocations = %v, want 0", allocations)
		}
	})
}

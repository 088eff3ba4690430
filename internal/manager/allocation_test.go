//go:build !race

package manager

import "testing"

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

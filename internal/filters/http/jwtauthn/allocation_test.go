//go:build !race

package jwtauthn

import (
	"testing"

	"github.com/sendling/sendling/internal/message"
)

func TestCacheHitDoesNotAllocate(t *testing.T) {
	s := newSigner("k")
	providers := providerNamed("p", `issuer:"p" audiences:"api" jwt_cache_config{} forward_payload_header:"x"`+subToUser+localKeys(s)) +
		providerNamed("other", `issuer:"other"`+localKeys(s))
	value := "Bearer " + s.sign(`{"iss":"p","aud":"api","sub":"ann"}`)
	for _, requirement := range []string{`provider_name:"p"`, "allow_missing{}"} {
		g, req := start(t, providers+requires(requirement)), get("/a?b=c")
		next := message.HandlerFunc(func(*message.Request) (*message.Response, error) { return nil, nil })
		allocations := testing.AllocsPerRun(100, func() {
			req.Header.Reset()
			req.Header.Add("authorization", value)
			must(g.filter.RoundTrip(req, next))
		})
		if g.wantCount("jwt_cache_hit", 100); allocations != 0 {
			t.Errorf("%s: %v allocations for a hit", requirement, allocations)
		}
	}
}

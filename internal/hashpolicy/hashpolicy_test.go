package hashpolicy_test

import (
	"math/bits"
	"net/netip"
	"testing"

	"github.com/cespare/xxhash/v2"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/message"
)

func TestHashes(t *testing.T) {
	req := message.NewRequest(t.Context(), "GET", "example.test", "/p?user=ann&user=bob")
	req.Header.Add("x-user", "v1-ann")
	req.Header.Add("cookie", `a=1; id="7"`)
	req.Header.Add("x-twice", "b")
	req.Header.Add("x-twice", "a")
	req.Info.ClientIP, req.Info.State = netip.MustParseAddr("192.0.2.1"), message.State{{Key: "tenant", Value: "acme"}}
	sum := xxhash.Sum64String
	chained := xxhash.NewWithSeed(sum("a"))
	if _, err := chained.WriteString("b"); err != nil {
		t.Fatal(err)
	}
	const user, missing = `query_parameter { name: "user" }`, `header { header_name: "x-none" }`
	tests := []struct {
		policies string
		want     uint64
	}{
		{`{ header { header_name: "X-User" } }`, sum("v1-ann")},
		{`{ header { header_name: ":authority" } }`, sum("example.test")},
		{`{ header { header_name: "x-twice" } }`, chained.Sum64()},
		{`{ header { header_name: "x-user" regex_rewrite { pattern { regex: "^v.-" } } } }`, sum("ann")},
		{`{ cookie { name: "id" ttl {} } }`, sum("7")},
		{`{ connection_properties { source_ip: true } }`, sum("192.0.2.1")},
		{`{ filter_state { key: "tenant" } }`, sum("acme")},
		{`{` + user + `}, {` + user + `}`, bits.RotateLeft64(sum("ann"), 1) ^ sum("ann")},
		{`{` + user + ` terminal: true }, { cookie { name: "id" } }`, sum("ann")},
		{`{` + missing + ` terminal: true }, {` + user + `}`, sum("ann")},
		{`{` + missing + `}, { cookie { name: "none" } }, { connection_properties {} }`, 0},
	}
	for _, tt := range tests {
		cfg := compiletest.Parse(t, &routev3.RouteAction{}, "hash_policy: ["+tt.policies+"]")
		got, ok, cookies := hashpolicy.Compile(compiletest.NewResource(t).Scope(), cfg.GetHashPolicy()).Hash(req)
		if got != tt.want || ok != (tt.want != 0) || cookies != nil {
			t.Errorf("%s: hash = %x, %v, %q; want %x", tt.policies, got, ok, cookies, tt.want)
		}
	}
}

package route_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
)

func TestAddingHostsLeavesTheTableAlone(t *testing.T) {
	host := func(name, domain string) string {
		return fmt.Sprintf(`name: %q domains: %q routes { match { prefix: "/" } route { cluster: "c" } }`, name, domain)
	}
	base := newTable(t, "virtual_hosts { "+host("own", "*.test")+" }")
	with := func(domain string) (*route.Table, error) {
		cfg := compiletest.Parse(t, &routev3.VirtualHost{}, host("added", domain))
		return base.With([]*route.Host{base.CompileHost(newContext(compiletest.NewResource(t)), cfg)})
	}
	if _, err := with("*.TEST"); err == nil || !strings.Contains(err.Error(), "claimed twice") {
		t.Errorf("a domain that is taken: %v", err)
	}
	merged, err := with("*.b.test")
	if err != nil {
		t.Fatal(err)
	}
	req := newRequest("/")
	req.Authority = "a.b.test"
	if before, after := mustMatch(t, base, req).VirtualHostName(), mustMatch(t, merged, req).VirtualHostName(); before != "own" || after != "added" {
		t.Errorf("the host was %q and is %q", before, after)
	}
}

func TestInlineTableRefusesVHDS(t *testing.T) {
	resource := compiletest.NewResource(t)
	route.Compile(newContext(resource), &routev3.RouteConfiguration{Vhds: &routev3.Vhds{}}, route.Options{})
	compiletest.WantProblem(t, resource, "deliver it through rds")
}

// BenchmarkAdmit should take as long for each route in a large table as in a small one.
func BenchmarkAdmit(b *testing.B) {
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), route.Tables())
	if err != nil {
		b.Fatal(err)
	}
	for _, size := range []struct{ hosts, routes int }{{1, 5000}, {1, 50000}, {50000, 1}} {
		b.Run(fmt.Sprintf("%d hosts of %d routes", size.hosts, size.routes), func(b *testing.B) {
			var text strings.Builder
			for h := range size.hosts {
				fmt.Fprintf(&text, `virtual_hosts { name: "h%d" domains: "h%[1]d.test" `, h)
				for r := range size.routes {
					fmt.Fprintf(&text, `routes { match { prefix: "/%d/" } route { cluster: "c" timeout { seconds: 1 } }
						request_headers_to_add { header { key: "x-route" value: "%0350[1]d" } } } `, r)
				}
				text.WriteString("} ")
			}
			cfg := compiletest.Parse(b, &routev3.RouteConfiguration{}, text.String())
			services := &extension.Services{Checker: checker, Env: compile.Env{Log: slog.New(slog.DiscardHandler)}}
			for b.Loop() {
				resource, err := services.Admit("table", "large", cfg, func(ctx extension.Context) { route.Compile(ctx, cfg, route.Options{}) })
				if err != nil {
					b.Fatal(err)
				}
				resource.Release()
			}
		})
	}
}

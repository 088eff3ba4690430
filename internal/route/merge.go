package route

import (
	"fmt"
	"maps"
	"slices"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/extension"
)

// Host is a virtual host that was compiled apart from its table.
type Host struct {
	name     string
	domains  []string
	compiled *virtualHost
}

// CompileHost compiles the virtual host at ctx as if t listed it. It does not change t.
func (t *Table) CompileHost(ctx extension.Context, cfg *routev3.VirtualHost) *Host {
	return &Host{name: cfg.GetName(), domains: cfg.GetDomains(), compiled: newCompiler(t.settings).virtualHost(ctx, cfg, t.top)}
}

// With returns a copy of t that has the hosts too, or an error if a domain is claimed twice.
func (t *Table) With(hosts []*Host) (*Table, error) {
	merged := *t
	for _, set := range []*domainSet{&merged.hosts.exact, &merged.hosts.suffixes, &merged.hosts.prefixes} {
		set.hosts, set.lengths = maps.Clone(set.hosts), slices.Clone(set.lengths)
	}
	for _, host := range hosts {
		for _, domain := range host.domains {
			if !merged.hosts.add(domain, host.compiled) {
				return nil, fmt.Errorf("virtual host %q: domain %q is claimed twice; list each domain once in a route configuration", host.name, domain)
			}
		}
	}
	return &merged, nil
}

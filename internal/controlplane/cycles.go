package controlplane

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// FindCycles reports each ring of static clusters and discovery streams in which none can
// work before the next does. ads and cds are the resources that ads_config and cds_config
// were compiled in, and may be nil.
func FindCycles(clusters map[string]*compile.Resource, ads, cds *compile.Resource) {
	search := cycleSearch{clusters: clusters, ads: ads, cds: cds, visited: make(map[*compile.Resource]bool)}
	search.visit("ADS", ads)
	search.visit("CDS", cds)
	for _, name := range slices.Sorted(maps.Keys(clusters)) {
		search.visit(fmt.Sprintf("cluster %q", name), clusters[name])
	}
}

type cycleSearch struct {
	clusters map[string]*compile.Resource
	ads, cds *compile.Resource
	visited  map[*compile.Resource]bool
	// trail leads to the resource being visited.
	trail []link
}

// link is one need of a resource.
type link struct {
	compile.Need
	from *compile.Resource
	text string
}

func (c *cycleSearch) visit(name string, resource *compile.Resource) {
	if resource == nil || c.visited[resource] {
		return
	}
	c.visited[resource] = true
	for _, need := range resource.Needs() {
		nextName, next, way := c.provider(need)
		c.trail = append(c.trail, link{need, resource, fmt.Sprintf("%s %s %s", name, c.verb(resource, need), way)})
		if start := slices.IndexFunc(c.trail, func(l link) bool { return l.from == next }); start >= 0 {
			c.report(c.trail[start:])
		} else {
			c.visit(nextName, next)
		}
		c.trail = c.trail[:len(c.trail)-1]
	}
}

// provider returns what must work for a need to be met, and the words for how it is met.
func (c *cycleSearch) provider(need compile.Need) (name string, resource *compile.Resource, way string) {
	if need.Cluster == "" {
		return "ADS", c.ads, "over ADS"
	}
	name = fmt.Sprintf("cluster %q", need.Cluster)
	if static := c.clusters[need.Cluster]; static != nil {
		return name, static, "through " + name
	}
	return "CDS", c.cds, "through " + name + ", which only CDS can deliver"
}

func (c *cycleSearch) verb(from *compile.Resource, need compile.Need) string {
	switch {
	case from == c.ads || from == c.cds:
		return "comes"
	case need.Secret != "":
		return fmt.Sprintf("needs secret %q", need.Secret)
	}
	return "needs part of its configuration"
}

// report fails the ring's last cluster, where the cure usually lies.
func (c *cycleSearch) report(ring []link) {
	steps, blamed := make([]string, len(ring)), ring[0]
	for i, l := range ring {
		if steps[i] = l.text; l.from != c.ads && l.from != c.cds {
			blamed = l
		}
	}
	fix := "get this from a file, or through a static cluster that needs none of these"
	blamed.Scope.Failf(fix, "this is a cycle, so none of it could ever start: %s", strings.Join(steps, ", and "))
}

package controlplane

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// aggregated is the name by which a [compile.Need] refers to the ADS stream.
const aggregated = ""

// FindCycles reports each ring of static clusters, and the ADS stream, in which none can
// work before the next does. ads is the resource that ads_config was compiled in, or nil.
func FindCycles(clusters map[string]*compile.Resource, ads *compile.Resource) {
	search := cycleSearch{resources: make(map[string]*compile.Resource), visited: make(map[string]bool)}
	maps.Copy(search.resources, clusters)
	search.resources[aggregated] = ads
	for _, name := range slices.Sorted(maps.Keys(search.resources)) {
		search.visit(name)
	}
}

// link is one need of a cluster, or of the ADS stream.
type link struct {
	from string
	compile.Need
}

type cycleSearch struct {
	resources map[string]*compile.Resource
	visited   map[string]bool
	// trail leads to the resource being visited.
	trail []link
}

func (c *cycleSearch) visit(name string) {
	if c.visited[name] || c.resources[name] == nil {
		return
	}
	c.visited[name] = true
	for _, need := range c.resources[name].Needs() {
		c.trail = append(c.trail, link{name, need})
		if start := slices.IndexFunc(c.trail, func(l link) bool { return l.from == need.Cluster }); start >= 0 {
			reportRing(c.trail[start:])
		} else {
			c.visit(need.Cluster)
		}
		c.trail = c.trail[:len(c.trail)-1]
	}
}

// reportRing fails the last link, which is the one that closes the ring.
func reportRing(ring []link) {
	steps := make([]string, len(ring))
	for i, l := range ring {
		steps[i] = l.String()
	}
	last := ring[len(ring)-1]
	fix := "get this from a file, or through a cluster that needs none of these"
	if last.Cluster != aggregated && last.Secret != "" {
		fix = "get this secret from a file, or through a cluster of its own that does not use it"
	}
	last.Scope.Failf(fix, "this is a cycle, so none of it could ever start: %s", strings.Join(steps, ", and "))
}

func (l link) String() string {
	what := "its configuration"
	if l.Secret != "" {
		what = fmt.Sprintf("secret %q", l.Secret)
	}
	switch {
	case l.from == aggregated:
		return fmt.Sprintf("ADS goes through cluster %q", l.Cluster)
	case l.Cluster == aggregated:
		return fmt.Sprintf("cluster %q needs %s from ADS", l.from, what)
	}
	return fmt.Sprintf("cluster %q needs %s through cluster %q", l.from, what, l.Cluster)
}

package stats

import (
	"strconv"
	"strings"
)

// Foreign makes statistics with one set of labels, in families that another project defines.
// Prometheus shows each under just its family's name. It is not safe for concurrent use.
type Foreign struct {
	store             *Store
	namespace, suffix string
	labels            []Label
	releases          []func()
}

// Foreign ignores the scope's prefix. namespace starts the names that stats_config and /stats see.
func (s Scope) Foreign(namespace string, labels []Label) *Foreign {
	pairs := make([]string, len(labels))
	for i, label := range labels {
		// Escaped and not replaced, so that different values never share a name.
		pairs[i] = label.Name + "=" + strings.ReplaceAll(strconv.Quote(label.Value), ":", `\x3a`)
	}
	return &Foreign{store: s.store, namespace: namespace, suffix: "{" + strings.Join(pairs, ",") + "}", labels: labels}
}

// Counter returns the counter of a family.
func (f *Foreign) Counter(family string) *Counter { return holdForeign(f, &f.store.counters, family) }

// Gauge returns the gauge of a family.
func (f *Foreign) Gauge(family string) *Gauge { return holdForeign(f, &f.store.gauges, family) }

// Histogram returns the histogram of a family.
func (f *Foreign) Histogram(family string) *Histogram {
	return holdForeign(f, &f.store.histograms, family)
}

// Release drops the statistics that f returned, but for those that another Foreign returned too.
func (f *Foreign) Release() {
	for _, release := range f.releases {
		release()
	}
	f.releases = nil
}

func holdForeign[T Kind](f *Foreign, t *table[T], family string) *T {
	id := Identity{Name: f.namespace + family + f.suffix, Family: family, Labels: f.labels, Foreign: true}
	held, release := Scope{store: f.store, prefix: Identity{Name: id.Name}}.Hold()
	f.releases = append(f.releases, release)
	return lookUp(held, t, id)
}

package stats

import (
	"strconv"
	"strings"
)

// ForeignCounter returns a counter of a family that another project defines, which Prometheus
// shows under just that name. It is kept until drop is called, whatever the scope's prefix.
func (s Scope) ForeignCounter(family string, labels []Label) (counter *Counter, drop func()) {
	pairs := make([]string, len(labels))
	for i, label := range labels {
		// Escaped and not replaced, so that different values never share a name.
		pairs[i] = label.Name + "=" + strings.ReplaceAll(strconv.Quote(label.Value), ":", `\x3a`)
	}
	name := family + "{" + strings.Join(pairs, ",") + "}"
	counter, _ = s.store.counters.get(Identity{Name: name, Family: family, Labels: labels, Foreign: true}, &s.store.rules)
	return counter, func() { s.store.counters.remove(name) }
}

package statsink

import (
	"slices"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestStatsdLinesAfterAResetAndABurst(t *testing.T) {
	var store stats.Store
	store.Follow(stats.Rules{KeepSamples: true})
	scope := store.Root().Labelled("who", "a,b")
	r, d := reader{store: &store, refresh: func() {}}, statsd{style: dogTags}
	scope.Counter("count").Add(5)
	r.read()

	scope.Counter("count").Reset()
	scope.Counter("count").Add(2)
	scope.Gauge("level").Set(-1)
	for range 512 {
		scope.Histogram("time").Observe(1500 * time.Microsecond)
	}
	lines := d.render(r.read())
	want := []string{"count:2|c|#who:a_b", "level:0|g|#who:a_b", "time:1.500|ms|@0.25|#who:a_b"}
	if len(lines) != 2+128 || !slices.Equal(slices.Compact(slices.Clone(lines)), want) {
		t.Errorf("got %d lines, of %q; want 130, of %q", len(lines), slices.Compact(lines), want)
	}
}

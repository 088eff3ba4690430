package report

import (
	"log/slog"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func from(r *Reporter, workload string) *Connection {
	c := r.Begin("hbone", netip.AddrPort{})
	c.Source.Workload = workload
	return c
}

// opened returns the count of each series, by its source workload.
func opened(store *stats.Store) map[string]uint64 {
	counts := make(map[string]uint64)
	for _, e := range store.Counters() {
		for _, label := range e.Labels {
			if e.Family == "istio_tcp_connections_opened_total" && label.Name == "source_workload" {
				counts[label.Value] = e.Stat.Value()
			}
		}
	}
	return counts
}

func TestASeriesExpiresOnlyWhenUnused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var store stats.Store
		r := New(slog.New(slog.DiscardHandler), store.Root())
		bare := len(store.Counters())
		go r.Expire(t.Context())
		// The two names differ only in what /stats cannot show.
		long, brief := from(r, "a:b"), from(r, "a_b")
		long.Open()
		brief.Open()
		brief.End("", nil)

		time.Sleep(seriesLife - time.Second)
		if got := opened(&store); len(got) != 2 {
			t.Errorf("before the time is up, there are %v", got)
		}
		time.Sleep(2 * sweepInterval)
		if got := opened(&store); len(got) != 1 || got["a:b"] != 1 {
			t.Errorf("with one connection open, there are %v", got)
		}
		long.End(Denied, nil)
		time.Sleep(seriesLife + 2*sweepInterval)
		if left := store.Counters(); len(left) != bare {
			t.Errorf("in the end, there are %v", left)
		}
	})
}

func TestSeriesAreBoundedAndLoseNoCount(t *testing.T) {
	var store stats.Store
	r := New(slog.New(slog.DiscardHandler), store.Root())
	for i := range maxSeries + 10 {
		from(r, strconv.Itoa(i)).End(Denied, nil)
	}
	if got := opened(&store); len(got) != maxSeries+1 || got[unknown] != 10 {
		t.Errorf("there are %d series, and the overflow counts %d", len(got), got[unknown])
	}
}

func TestBaggage(t *testing.T) {
	w := &directory.Workload{Owner: "a,b;c", OwnerKind: "job", Namespace: "shop", CanonicalName: "app", CanonicalRevision: "v1", Cluster: "c", Region: "r", Zone: "z"}
	if got := ParseBaggage(Baggage(w)); got != PeerOf(w) {
		t.Errorf("%q gave %+v", Baggage(w), got)
	}
	odd := " service.name = app ;p=1,,x,service.version=%zz,cloud.region=" + strings.Repeat("r", maxBaggageValue+1)
	if got := ParseBaggage(odd); got != (Peer{App: "app"}) {
		t.Errorf("odd baggage gave %+v", got)
	}
}

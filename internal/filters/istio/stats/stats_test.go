package stats

import (
	"log/slog"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type fixture struct {
	store    stats.Store
	services extension.Services
}

// listen starts a filter as a listener would.
func (x *fixture) listen(t *testing.T, cfg *statspb.PluginConfig) (*httpFilter, *compile.Resource) {
	x.services.RootStats = x.store.Root()
	resource := compile.NewResource(compile.Env{Log: slog.New(slog.DiscardHandler)}, "")
	f := compileHTTP(extension.Context{Scope: resource.Scope(), Services: &x.services}, cfg).(*httpFilter)
	if err := resource.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(resource.Release)
	return f, resource
}

func (x *fixture) requests() (series int, sum uint64) {
	for _, e := range x.store.Counters() {
		if e.Family == "istio_requests_total" {
			series, sum = series+1, sum+e.Stat.Value()
		}
	}
	return series, sum
}

func serve(f *httpFilter, host string) {
	now := time.Now()
	f.Observe(&message.Request{Authority: host, Info: &message.Info{Start: now}}, &message.Response{Status: 200}, nil, now)
}

func TestSeriesOutliveAListenerAndGoWithTheLast(t *testing.T) {
	var x fixture
	first, old := x.listen(t, &statspb.PluginConfig{})
	serve(first, "a")
	second, current := x.listen(t, &statspb.PluginConfig{Metrics: []*statspb.MetricConfig{{Name: "request_bytes", Drop: true}}})
	old.Release()
	serve(second, "a")
	if series, sum := x.requests(); series != 1 || sum != 2 {
		t.Errorf("%d series count %d", series, sum)
	}
	current.Release()
	if series, _ := x.requests(); series+len(x.store.Gauges())+len(x.store.Histograms()) > 0 {
		t.Errorf("left are %v, %v and %v", x.store.Counters(), x.store.Gauges(), x.store.Histograms())
	}
}

func TestIdleSeriesGoOnlyWhenRoomIsShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var x fixture
		f, _ := x.listen(t, &statspb.PluginConfig{})
		serve(f, "rare")
		time.Sleep(3 * crowdedLife)
		if series, _ := x.requests(); series != 1 {
			t.Fatalf("with room to spare, there are %d series", series)
		}
		for i := range defaultLimit / 2 {
			serve(f, strconv.Itoa(i))
		}
		time.Sleep(2 * longestSweep)
		if series, _ := x.requests(); series != defaultLimit/2 {
			t.Errorf("there are %d series, where only the idle one should have gone", series)
		}
	})
}

func TestALastingCallKeepsItsSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x := fixture{services: extension.Services{StatsEviction: time.Minute}}
		f, _ := x.listen(t, &statspb.PluginConfig{})
		bare := len(x.store.Counters())
		lasting := f.messages.open(&labels{}, nil)
		time.Sleep(time.Hour)
		if got := len(x.store.Counters()) - bare; got != 2 {
			t.Errorf("the call has %d series", got)
		}
		lasting.close()
		time.Sleep(2 * time.Minute)
		if got := len(x.store.Counters()) - bare; got != 0 {
			t.Errorf("%d series outlast the call", got)
		}
	})
}

package source_test

import (
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// reloader loads one configuration after another into a pool and a store.
type reloader struct {
	t     *testing.T
	stats stats.Store
	pool  *source.Pool
	store *secret.Store
}

func newReloader(t *testing.T, providers map[string]*provider) *reloader {
	r, log := &reloader{t: t}, slog.New(slog.DiscardHandler)
	r.pool = source.NewPool(source.Options{Log: log, Stats: r.stats.Root(), Drivers: benchOf(providers).Drivers})
	r.store = secret.NewStore(secret.Options{Log: log, Stats: r.stats.Root()})
	t.Cleanup(r.pool.Close)
	t.Cleanup(r.store.Close)
	return r
}

func (r *reloader) load(secrets string) (*source.Set, *compile.Resource) {
	cfg, resource := new(secretsv1.Sources), compiletest.NewResource(r.t)
	must(document.Decode("a.yaml", []byte("secrets: "+secrets), cfg))
	set := r.pool.Compile(resource.Scope(), cfg.GetSecrets(), "")
	set.Offer(r.store)
	wantEqual(r.t, "start", resource.Start(), nil)
	synctest.Wait()
	return set, resource
}

func (r *reloader) wantGauges(name string, valid int64, expiry time.Time) {
	r.t.Helper()
	synctest.Wait()
	scope := r.stats.Root().Sub("source").Labelled("sendling_source", name)
	wantEqual(r.t, "valid", scope.Gauge("valid").Value(), valid)
	wantEqual(r.t, "expiry", scope.Gauge("expiry_timestamp_seconds").Value(), max(expiry.Unix(), 0))
}

func TestStatisticsFollowAValueToItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &provider{life: time.Minute}
		r, expiry := newReloader(t, map[string]*provider{"t": p}), time.Now().Add(time.Minute)
		r.load("{a: {url: {url: t}}}")
		r.wantGauges("a", 1, expiry)
		p.set(func() { p.err = errors.New("down") })
		time.Sleep(time.Minute)
		r.wantGauges("a", 0, expiry)
		scope := r.stats.Root().Sub("source").Labelled("sendling_source", "a")
		wantEqual(t, "refreshes", scope.Counter("refreshes").Value(), 1)
		wantEqual(t, "failures", int(scope.Counter("failures").Value()), p.fetches()-1)
	})
}

func TestGaugesAreThoseOfTheSourceThatOutlastsAReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReloader(t, map[string]*provider{"hour": {life: time.Hour}, "day": {life: 24 * time.Hour}, "down": {err: errors.New("down")}})
		_, first := r.load("{a: {url: {url: hour}}}")
		_, refused := r.load("{a: {url: {url: day}}}")
		refused.Release()
		r.wantGauges("a", 1, time.Now().Add(time.Hour))
		r.load("{a: {url: {url: down}}}")
		first.Release()
		r.wantGauges("a", 0, time.Time{})
	})
}

func TestTheStoreFollowsAReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReloader(t, map[string]*provider{"t": {}})
		_, first := r.load("{kept: {url: {url: t}}, gone: {url: {url: t}}}")
		user := compiletest.NewResource(t)
		kept := r.store.Token(user.Scope(), &tlsv3.SdsSecretConfig{Name: "kept"})
		r.load("{kept: {url: {url: t}, optional: true}}")
		first.Release()
		wantEqual(t, "optional", kept.Optional(), true)
		r.store.Token(user.Scope(), &tlsv3.SdsSecretConfig{Name: "kept"})
		wantEqual(t, "problems with what is kept", len(user.Problems()), 0)
		r.store.Token(user.Scope(), &tlsv3.SdsSecretConfig{Name: "gone"})
		wantEqual(t, "problems with what is gone", len(user.Problems()), 1)
	})
}

func TestNobodyWaitsForASourceThatHasStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set, resource := newReloader(t, map[string]*provider{"t": {}}).load("{a: {url: {url: t}}}")
		asked := set.Lookup("a").Refresh("t1")
		resource.Release()
		select {
		case <-asked:
		case <-time.After(time.Minute):
			t.Error("the wait for a fetch outlasted the source")
		}
		time.Sleep(time.Minute)
		wantEqual(t, "a later wait", set.Lookup("a").Refresh("t1"), nil)
	})
}

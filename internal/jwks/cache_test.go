package jwks

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func keySet(kids ...string) string {
	var keys []string
	for _, kid := range kids {
		keys = append(keys, fmt.Sprintf(`{"kty":"oct","kid":%q,"k":"dGVzdA"}`, kid))
	}
	return string(document(keys...))
}

// issuer is every cluster, and a JWKS endpoint whose path /hung never answers.
type issuer struct {
	mu      sync.Mutex
	status  int
	body    string
	latency time.Duration
	fetches []time.Time
}

func (*issuer) Expect(compile.Scope, string)     {}
func (i *issuer) Handler(string) message.Handler { return i }

func (i *issuer) RoundTrip(req *message.Request) (*message.Response, error) {
	if req.Path == "/hung" {
		<-req.Context().Done()
		return nil, req.Err()
	}
	i.mu.Lock()
	i.fetches = append(i.fetches, time.Now())
	status, body, latency := i.status, i.body, i.latency
	i.mu.Unlock()
	select {
	case <-time.After(latency):
	case <-req.Context().Done():
		return nil, req.Err()
	}
	resp := message.NewResponse(status)
	resp.Body = message.BytesBody([]byte(body))
	return resp, nil
}

func (i *issuer) serve(status int, body string, latency time.Duration) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.status, i.body, i.latency = status, body, latency
}

// seen returns the times of the fetches, once nothing more is happening.
func (i *issuer) seen() []time.Time {
	synctest.Wait()
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.fetches)
}

type fixture struct {
	*testing.T
	issuer
	cache *Cache
}

func run(t *testing.T, test func(f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t}
		f.serve(200, keySet("a"), 0)
		f.cache = NewCache(Options{Log: slog.New(slog.DiscardHandler), Clusters: &f.issuer, StalenessLimit: time.Hour})
		defer f.cache.Close()
		test(f)
	})
}

type user struct {
	*Source
	*compile.Resource
	Counters
}

func (f *fixture) use(path, extra string) user {
	u := user{Resource: compiletest.NewResource(f), Counters: Counters{new(stats.Counter), new(stats.Counter)}}
	cfg := fmt.Sprintf(`http_uri{uri:"https://idp.test%s" cluster:"idp" timeout{seconds:5}} %s`, path, extra)
	u.Source = f.cache.Remote(u.Scope(), compiletest.Parse(f, &jwtv3.RemoteJwks{}, cfg), u.Counters)
	return u
}

// warm returns a user that holds key "a".
func (f *fixture) warm(extra string) user {
	u := f.use("/keys", extra)
	f.cache.Start()
	f.await(u)
	f.wantKey(u, "a")
	return u
}

func (f *fixture) await(u user) time.Duration {
	start := time.Now()
	if err := warmup.Wait(f.Context(), u.Gates(), false); err != nil {
		f.Fatal(err)
	}
	return time.Since(start)
}

func (f *fixture) wantKey(u user, kid string) {
	f.Helper()
	synctest.Wait()
	if set := u.Keys(time.Now()); set == nil || !set.Has(kid) {
		f.Fatalf("keys = %v, want %q among them", set, kid)
	}
}

func (f *fixture) wantFetches(want int) {
	f.Helper()
	if got := len(f.seen()); got != want {
		f.Fatalf("%d fetches, want %d", got, want)
	}
}

func (f *fixture) refetch(u user, kid string) (found bool, waited time.Duration) {
	start := time.Now()
	set := u.Refetch(new(message.Request), kid)
	return set != nil && set.Has(kid), time.Since(start)
}

func TestNothingIsFetchedBeforeStart(t *testing.T) {
	run(t, func(f *fixture) {
		u := f.use("/keys", "")
		time.Sleep(time.Hour)
		f.wantFetches(0)
		if u.Gates()[0].IsSettled() {
			f.Error("the gate settled before Start")
		}
	})
}

func TestFirstFetchIsRetriedQuickly(t *testing.T) {
	run(t, func(f *fixture) {
		f.serve(503, "", 0)
		u := f.use("/keys", `async_fetch{failed_refetch_duration{seconds:30}}`)
		f.cache.Start()
		start := time.Now()
		for len(f.seen()) < 3 {
			time.Sleep(10 * time.Millisecond)
		}
		f.serve(200, keySet("a"), 0)
		f.await(u)
		f.wantKey(u, "a")
		f.wantFetches(4)
		if took := time.Since(start); took > 2*time.Second || u.Failed.Value() != 3 || u.Success.Value() != 1 {
			f.Errorf("ready after %v, %d failures and %d successes", took, u.Failed.Value(), u.Success.Value())
		}
	})
}

func TestGateGivesUpWhileRetriesGoOn(t *testing.T) {
	run(t, func(f *fixture) {
		f.serve(200, `{"keys":[]}`, 0)
		u := f.use("/keys?secret=x", "")
		f.cache.Start()
		gate, want := u.Gates()[0], `key set "https://idp.test/keys": the key set is empty`
		if waited := f.await(u); waited != warmUpLimit || gate.IsOpen() || gate.String() != want || u.Keys(time.Now()) != nil {
			f.Fatalf("after %v the gate is %q, open %v", waited, gate, gate.IsOpen())
		}
		f.serve(200, keySet("a"), 0)
		time.Sleep(longestFirstRetry)
		f.wantKey(u, "a")
		if !gate.IsOpen() {
			f.Error("late keys did not open the gate")
		}
	})
}

func TestProvidersAreIndependent(t *testing.T) {
	run(t, func(f *fixture) {
		hung, good := f.use("/hung", `async_fetch{fast_listener:true}`), f.use("/keys", "")
		f.cache.Start()
		if waited := f.await(hung) + f.await(good); waited != 0 || hung.Keys(time.Now()) != nil {
			f.Errorf("waited %v; the hung provider has keys %v", waited, hung.Keys(time.Now()))
		}
		f.wantKey(good, "a")
	})
}

func TestRefreshComesBeforeCacheDurationEnds(t *testing.T) {
	for extra, lifetime := range map[string]time.Duration{
		"":                              10 * time.Minute,
		"cache_duration{seconds:2}":     2 * time.Second,
		"cache_duration{seconds:86400}": time.Hour, // the staleness limit
	} {
		run(t, func(f *fixture) {
			u := f.warm(extra)
			first := u.Keys(time.Now())
			time.Sleep(5 * lifetime)
			times, gaps := f.seen(), make(map[time.Duration]bool)
			for i := range times[1:] {
				gap := times[i+1].Sub(times[i])
				if gaps[gap] = true; gap < lifetime*8/10 || gap > lifetime*9/10 {
					f.Errorf("refreshed after %v of %v", gap, lifetime)
				}
			}
			if len(gaps) < 2 || u.Keys(time.Now()) != first {
				f.Errorf("gaps = %v, want them to differ and the unchanged set to be kept", gaps)
			}
		})
	}
}

func TestOutageKeepsKeysUntilTheyAreStale(t *testing.T) {
	for _, reply := range []struct {
		status int
		body   string
	}{{503, ""}, {302, keySet("b")}, {200, "<html>"}, {200, `{"keys":[]}`}} {
		run(t, func(f *fixture) {
			u := f.warm(`async_fetch{failed_refetch_duration{seconds:60}}`)
			f.serve(reply.status, reply.body, 0)
			time.Sleep(time.Hour - time.Second)
			f.wantKey(u, "a")
			time.Sleep(time.Second)
			if u.Keys(time.Now()) != nil {
				f.Error("stale keys are still served")
			}
			f.serve(200, keySet("b"), 0)
			time.Sleep(time.Minute)
			f.wantKey(u, "b")
		})
	}
}

func TestRetryPolicyAndFailedRefetchDuration(t *testing.T) {
	run(t, func(f *fixture) {
		f.warm(`async_fetch{failed_refetch_duration{seconds:30}}
			retry_policy{num_retries{value:2} retry_back_off{base_interval{seconds:1} max_interval{seconds:5}}}`)
		f.serve(503, "", 0)
		time.Sleep(12 * time.Minute)
		times := f.seen()[1:]
		for i := range 6 {
			gap := times[i+1].Sub(times[i])
			if ok := [...]bool{gap < time.Second, gap < 2*time.Second, gap == 30*time.Second}[i%3]; !ok {
				f.Errorf("failure %d was followed by a wait of %v", i+1, gap)
			}
		}
		bad := f.use("/keys", `retry_policy{retry_back_off{base_interval{seconds:2} max_interval{seconds:1}}}`)
		compiletest.WantProblem(f, bad.Resource, "retry_policy.retry_back_off.max_interval")
	})
}

func TestKeySetOutlivesItsFirstUser(t *testing.T) {
	run(t, func(f *fixture) {
		old := f.warm("")
		replacement := f.use("/keys", "")
		old.Release()
		f.wantKey(replacement, "a")
		f.wantFetches(1)
		time.Sleep(10 * time.Minute)
		f.wantFetches(2)
		if old.Success.Value() != 1 || replacement.Success.Value() != 1 {
			f.Errorf("counted %d and %d fetches, want one each", old.Success.Value(), replacement.Success.Value())
		}
		replacement.Release()
		time.Sleep(30 * time.Minute)
		if _, waited := f.refetch(replacement, "b"); waited != 0 {
			f.Errorf("waited %v for a released key set", waited)
		}
		f.wantFetches(2)
	})
}

func TestEachRealNewKeyCostsOneSharedFetch(t *testing.T) {
	run(t, func(f *fixture) {
		u := f.warm("")
		for i, kid := range []string{"b", "c"} {
			f.serve(200, keySet("a", kid), 50*time.Millisecond)
			var requests sync.WaitGroup
			for range 100 {
				requests.Go(func() {
					if found, waited := f.refetch(u, kid); !found || waited != 50*time.Millisecond {
						f.Errorf("key %s: found %v after %v", kid, found, waited)
					}
				})
			}
			requests.Wait()
			f.wantFetches(2 + i)
		}
	})
}

func TestInventedKeyIDs(t *testing.T) {
	run(t, func(f *fixture) {
		u := f.warm("")
		f.serve(200, keySet("a"), 200*time.Millisecond)
		var requests sync.WaitGroup
		var heldUp atomic.Int32
		for i := range 1000 { // for ten seconds
			requests.Go(func() {
				if _, waited := f.refetch(u, fmt.Sprint("invented-", i)); waited > 0 {
					heldUp.Add(1)
				}
			})
			time.Sleep(10 * time.Millisecond)
		}
		requests.Wait()
		f.wantFetches(1 + 4)
		if heldUp.Load() > 4*maxAwaitedIDs {
			f.Errorf("%d requests were held up", heldUp.Load())
		}
		f.serve(200, keySet("a", "real"), 0)
		time.Sleep(refetchPause)
		if found, _ := f.refetch(u, "real"); !found {
			f.Error("a real key was not found after the burst")
		}
	})
}

func TestSlowRefetchHoldsARequestForOneSecond(t *testing.T) {
	run(t, func(f *fixture) {
		u := f.warm("")
		f.serve(200, keySet("b"), 3*time.Second)
		for _, want := range []time.Duration{time.Second, 0} {
			if found, waited := f.refetch(u, "b"); found || waited != want {
				f.Errorf("found %v after %v, want to give up after %v", found, waited, want)
			}
		}
		time.Sleep(2 * time.Second)
		f.wantKey(u, "b")
	})
}

func TestRefetchDoesNotSettleForAFetchAlreadyUnderWay(t *testing.T) {
	run(t, func(f *fixture) {
		u := f.warm("cache_duration{seconds:2}")
		f.serve(200, keySet("a"), 300*time.Millisecond)
		for len(f.seen()) < 2 {
			time.Sleep(10 * time.Millisecond)
		}
		f.serve(200, keySet("b"), 0)
		if found, _ := f.refetch(u, "b"); !found {
			f.Error("the new key was not found")
		}
	})
}

// logLines passes on what is logged.
type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

func TestFileIsReloaded(t *testing.T) {
	name, lines := filepath.Join(t.TempDir(), "jwks.json"), make(logLines, 100)
	write := func(content, awaitedLog string) {
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		for line := ""; !strings.Contains(line, awaitedLog); {
			select {
			case line = <-lines:
			case <-time.After(time.Minute):
				t.Fatalf("%q was never logged", awaitedLog)
			}
		}
	}
	cache := NewCache(Options{Log: slog.New(slog.NewTextHandler(lines, nil))})
	defer cache.Close()
	cfg := &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: name}}

	missing := compiletest.NewResource(t)
	cache.Local(missing.Scope(), cfg, Provider{})
	compiletest.WantProblem(t, missing, "no such file")

	write(keySet("a"), "")
	first, second := compiletest.NewResource(t), compiletest.NewResource(t)
	cache.Local(first.Scope(), cfg, Provider{})
	cache.Start()
	write("{", "cannot reload")
	source := cache.Local(second.Scope(), cfg, Provider{})
	compiletest.Start(t, second)
	first.Release()
	if !source.Keys(time.Now()).Has("a") {
		t.Error("a bad file cost the last keys")
	}
	write(keySet("b"), "reloaded")
	if set := source.Keys(time.Now()); set.Has("a") || !set.Has("b") {
		t.Error("the new keys did not replace the old")
	}
}

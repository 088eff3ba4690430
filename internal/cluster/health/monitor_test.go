package health

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/warmup"
)

const (
	everySecond = "tcp_health_check {} timeout { nanos: 500000000 } interval { seconds: 1 } no_traffic_interval { seconds: 1 } "
	thresholds  = "unhealthy_threshold { value: 3 } healthy_threshold { value: 2 } "
)

// script plays one letter for each check, and repeats its last: pass, degraded, refused,
// excluded, retriable (b), network failure, timeout.
type script struct {
	letters string

	mu          sync.Mutex
	times       []time.Duration
	start       time.Time
	disconnects int
}

func (s *script) check(ctx context.Context) (result, error) {
	s.mu.Lock()
	letter := s.letters[min(len(s.times), len(s.letters)-1)]
	s.times = append(s.times, time.Since(s.start))
	s.mu.Unlock()
	switch letter {
	case 'n':
		return result{}, errors.New("connection refused")
	case 't':
		<-ctx.Done()
		return result{}, ctx.Err()
	}
	return map[byte]result{
		'p': pass, 'd': {verdict: passed, degraded: true}, 'b': {verdict: retriable},
		'r': refusal("status 503"), 'x': {verdict: refused, exclude: true},
	}[letter], nil
}

func (s *script) disconnect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disconnects++
}

func (s *script) seen() (times []time.Duration, disconnects int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.times), s.disconnects
}

func (r *rig) play(letters string) *script {
	s := &script{letters: letters, start: time.Now()}
	r.checker.newProbe = func(Target) probe { return s }
	return s
}

func (r *rig) anyTarget() Target { return r.target(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1}) }

func (r *rig) start() {
	compiletest.Start(r.t, r.resource)
	r.checker.SetInService(true)
	synctest.Wait()
}

func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestStates(t *testing.T) {
	states := map[byte]State{
		'H': {}, 'D': {Degraded: true}, 'F': {Failed: true}, 'G': {Failed: true, Degraded: true},
		'T': {Failed: true, TimedOut: true}, 'X': {Failed: true, Excluded: true},
	}
	for name, c := range map[string]struct{ results, states string }{
		"the first pass is enough":                {"p", "H"},
		"but not after a failure":                 {"npp", "FFH"},
		"network failures wait for the threshold": {"pnnn", "HHHF"},
		"so do retriable statuses and timeouts":   {"pbtt", "HHHT"},
		"a pass ends a streak":                    {"pnnpnnn", "HHHHHHF"},
		"a failure ends a streak":                 {"rpnpp", "FFFFH"},
		"a wrong answer counts at once":           {"pr", "HF"},
		"the latest failure sets the timeout":     {"trtpp", "TFTTH"},
		"exclusion lasts until recovery":          {"pxrpp", "HXXXH"},
		"degradation has no threshold":            {"pdpdrpp", "HDHDGFH"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t).compile(everySecond + thresholds)
				r.play(c.results)
				var changes atomic.Int32
				target := r.anyTarget()
				target.Changed = func() { changes.Add(1) }
				m := r.checker.Watch(target)
				wantEqual(t, "state at first", m.State(), State{Failed: true, Pending: true})
				r.start()
				for i := range c.results {
					if c.results[i] == 't' {
						sleep(500 * time.Millisecond)
					}
					wantEqual(t, "state after "+c.results[:i+1], m.State(), states[c.states[i]])
					wantEqual(t, "changes", int(changes.Load()), len(slices.Compact([]byte(c.states[:i+1]))))
					wantEqual(t, "healthy gauge", r.stat("healthy") == 1, !m.State().Failed)
					wantEqual(t, "degraded gauge", r.stat("degraded") == 1, m.State().Degraded)
					sleep(time.Second)
				}
			})
		})
	}
}

func TestIntervals(t *testing.T) {
	const base = thresholds + "tcp_health_check {} timeout { seconds: 100 } interval { seconds: 2 } "
	const all = `unhealthy_interval { seconds: 3 } unhealthy_edge_interval { seconds: 4 } healthy_edge_interval { seconds: 5 }
		no_traffic_interval { seconds: 6 } no_traffic_healthy_interval { seconds: 7 }`
	for name, c := range map[string]struct {
		config, results string
		traffic         bool
		pauses          string
	}{
		"each has its place":           {all, "pnnnnpp", true, "[2s 4s 4s 3s 3s 5s 2s]"},
		"without traffic":              {all, "pnnnpp", false, "[7s 6s 6s 6s 6s 7s]"},
		"defaults":                     {"", "pnnnpp", true, "[2s 2s 2s 2s 2s 2s]"},
		"defaults without traffic":     {"", "pr", false, "[1m0s 1m0s]"},
		"the edge follows unhealthy":   {"unhealthy_interval { seconds: 3 }", "pnrp", true, "[2s 3s 3s 2s]"},
		"a pause follows each timeout": {all, "tp", true, "[1m43s 5s]"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t).compile(base + c.config)
				if c.traffic {
					r.cluster.Stats.Counter("upstream_cx_total").Inc()
				}
				s := r.play(c.results)
				r.checker.Watch(r.anyTarget())
				r.start()
				sleep(5 * time.Minute)
				times, _ := s.seen()
				var pauses []time.Duration
				for i := range c.results {
					pauses = append(pauses, times[i+1]-times[i])
				}
				wantEqual(t, "first check", times[0], 0)
				wantEqual(t, "pauses", fmt.Sprint(pauses), c.pauses)
			})
		})
	}
}

func TestJitter(t *testing.T) {
	for config, most := range map[string]time.Duration{
		"interval_jitter { seconds: 2 }":                             3 * time.Second,
		"interval_jitter_percent: 50":                                1500 * time.Millisecond,
		"interval_jitter { seconds: 1 } interval_jitter_percent: 10": 2100 * time.Millisecond,
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t).compile(everySecond + thresholds + config + " initial_jitter { seconds: 30 }")
			s := r.play("p")
			r.checker.Watch(r.anyTarget())
			r.start()
			sleep(time.Hour)
			times, _ := s.seen()
			if times[0] <= 0 || times[0] >= 30*time.Second {
				t.Errorf("the first check came after %v", times[0])
			}
			var pauses []time.Duration
			for i := range times[1:] {
				pauses = append(pauses, times[i+1]-times[i])
			}
			if low, high := slices.Min(pauses), slices.Max(pauses); low < time.Second || high >= most || high-low < (most-time.Second)*3/4 {
				t.Errorf("with %s, pauses went from %v to %v", config, low, high)
			}
		})
	}
}

func TestConnectionIsDropped(t *testing.T) {
	for config, want := range map[string]int{"": 1, "reuse_connection { value: false }": 4} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t).compile(everySecond + thresholds + config)
			s := r.play("prtp")
			r.checker.Watch(r.anyTarget())
			r.start()
			sleep(4 * time.Second)
			_, disconnects := s.seen()
			wantEqual(t, "disconnects with "+config, disconnects, want)
		})
	}
}

func TestStatisticsAndLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		r := newRig(t)
		r.cluster.Log = slog.New(slog.NewTextHandler(&log, nil))
		r.compile(everySecond + thresholds + "always_log_health_check_failures: true").play("pnrppd")
		var passes atomic.Int32
		target := r.anyTarget()
		target.Passed = func() { passes.Add(1) }
		m := r.checker.Watch(target)
		r.start()
		sleep(5 * time.Second)

		resp := message.NewResponse(200)
		wantEqual(t, "allocations", testing.AllocsPerRun(10, func() { m.Inspect(resp) }), 0)
		wantEqual(t, "state", m.State(), State{Degraded: true})
		resp.Header.Add(immediateFailHeader, "true")
		m.Inspect(resp)
		wantEqual(t, "state", m.State(), State{Failed: true, Excluded: true, Degraded: true})
		wantEqual(t, "passes that left it healthy", passes.Load(), 3)
		r.wantStats(map[string]int{"attempt": 6, "success": 4, "failure": 3, "network_failure": 1, "passive_failure": 1})

		r.resource.Release()
		r.wantStats(map[string]int{"healthy": 0, "degraded": 0})
		want := []string{
			`"health check failed" upstream=127.0.0.1:1 reason="connection refused"`,
			`"endpoint is unhealthy" upstream=127.0.0.1:1 reason="status 503"`,
			"healthy again", "is degraded", "a response had " + immediateFailHeader,
		}
		if !slices.EqualFunc(slices.Collect(strings.Lines(log.String())), want, strings.Contains) {
			t.Errorf("the log is\n%s\nwant %q", &log, want)
		}
	})
}

func TestFirstRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t).compile(everySecond + thresholds)
		names := warmup.NewGate("names")
		r.resource.Scope().Await(names)
		r.play("t")
		r.start()

		taken := make(chan struct{})
		target := r.anyTarget()
		target.Changed = func() { <-taken }
		r.checker.Watch(target)
		r.checker.Watch(r.anyTarget()).Stop()
		sleep(time.Minute)
		wantEqual(t, "attempts before the other gates", r.stat("attempt"), 0)

		names.GiveUp()
		sleep(499 * time.Millisecond)
		wantEqual(t, "attempts", r.stat("attempt"), 1)
		wantEqual(t, "settled during the check", r.checker.firstRound.IsSettled(), false)
		sleep(time.Millisecond)
		wantEqual(t, "settled before the cluster knows the result", r.checker.firstRound.IsSettled(), false)
		close(taken)
		if err := warmup.Wait(t.Context(), r.resource.Gates(), false); err != nil {
			t.Error(err)
		}
	})
}

func TestFirstRoundWithNothingToCheck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t).compile(everySecond + thresholds)
		target := r.anyTarget()
		target.Override = r.override("disable_active_health_check: true")
		m := r.checker.Watch(target)
		r.start()
		wantEqual(t, "state", m.State(), State{})
		wantEqual(t, "open", r.checker.firstRound.IsOpen(), true)
		wantEqual(t, "attempts", r.stat("attempt"), 0)
	})
}

func TestStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t).compile(everySecond + thresholds)
		s := r.play("pt")
		r.start()
		m := r.checker.Watch(r.anyTarget())
		sleep(1100 * time.Millisecond)
		wantEqual(t, "healthy", r.stat("healthy"), 1)
		m.Stop()
		m.Stop()
		sleep(time.Minute)
		r.wantStats(map[string]int{"attempt": 2, "failure": 0, "healthy": 0})
		_, disconnects := s.seen()
		wantEqual(t, "disconnects", disconnects, 1)
	})
}

func TestSuccessor(t *testing.T) {
	for name, c := range map[string]struct {
		config, override string
		inherits         bool
	}{
		"the same check": {inherits: true},
		"another check":  {config: "reuse_connection {}"},
		"another port":   {override: "port_value: 9"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				old := newRig(t).compile(everySecond + thresholds)
				old.play("p")
				previous := old.checker.Watch(old.anyTarget())
				old.start()

				r := newRig(t)
				r.cluster.Stats = old.cluster.Stats
				r.compile(everySecond + thresholds + c.config).play("tp")
				target := r.anyTarget()
				target.Override = r.override(c.override)
				m := r.checker.Watch(target)
				m.Inherit(previous)
				compiletest.Start(t, r.resource)
				synctest.Wait()
				wantEqual(t, "healthy at once", m.State() == State{}, c.inherits)
				wantEqual(t, "warm at once", r.checker.firstRound.IsOpen(), c.inherits)

				sleep(time.Minute)
				wantEqual(t, "gauge beside a cluster that is not in service", r.stat("healthy"), 1)
				r.checker.SetInService(true)
				old.resource.Release()
				wantEqual(t, "gauge after the change", r.stat("healthy"), 1)
			})
		})
	}
}

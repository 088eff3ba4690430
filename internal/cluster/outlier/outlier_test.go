package outlier

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	anyNumber = "max_ejection_percent { value: 100 } "
	oneError  = "consecutive_5xx { value: 1 } "
	noStreaks = "consecutive_5xx {} consecutive_gateway_failure {} consecutive_local_origin_failure {} "
	split     = "split_external_local_origin_errors: true "
)

type rig struct {
	t        *testing.T
	resource *compile.Resource
	stats    stats.Scope
	detector *Detector
	hosts    []*Host
	changes  atomic.Int32
}

func start(t *testing.T, hosts int, config string) *rig {
	r := &rig{t: t, resource: compiletest.NewResource(t), stats: new(stats.Store).Root()}
	s := r.resource.Scope()
	r.detector = Compile(s, compiletest.Parse(t, &clusterv3.OutlierDetection{}, config), r.stats, s.Log())
	for i := range hosts {
		r.hosts = append(r.hosts, r.detector.Watch(strconv.Itoa(i), func() { r.changes.Add(1) }))
	}
	compiletest.Start(t, r.resource)
	return r
}

func (r *rig) ejected() string {
	indexes := []int{}
	for i, h := range r.hosts {
		if h.Ejected() {
			indexes = append(indexes, i)
		}
	}
	return fmt.Sprint(indexes)
}

func (r *rig) stat(name string) int {
	name = "outlier_detection.ejections_" + name
	return int(r.stats.Counter(name).Value()) + int(r.stats.Gauge(name).Value())
}

func (r *rig) wantStats(want map[string]int) {
	r.t.Helper()
	for name, value := range want {
		wantEqual(r.t, name, r.stat(name), value)
	}
}

func repeat(h *Host, outcome Outcome, times int) {
	for range times {
		h.Observe(outcome)
	}
}

func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func TestStreaks(t *testing.T) {
	const gateway = "consecutive_gateway_failure { value: 2 } enforcing_consecutive_gateway_failure { value: 100 } "
	outcomes := map[rune]Outcome{'.': succeeded, 'c': Connected, '5': serverError, 'g': gatewayError, 'u': unanswered, '-': ignored}
	// A host is ejected by the last outcome and no earlier one, unless no rule is named.
	for name, c := range map[string]struct{ config, outcomes, rule string }{
		"five errors of any kind":          {"", "5gu55", "consecutive_5xx"},
		"a success ends a streak":          {"", "5555.5555c55555", "consecutive_5xx"},
		"an ignored outcome does not":      {"", "5555-5", "consecutive_5xx"},
		"gateway failures":                 {gateway, "g5g.gu", "consecutive_gateway_failure"},
		"are not enforced by default":      {"consecutive_gateway_failure { value: 1 }", "gggg", ""},
		"a limit of zero is off":           {noStreaks, "55555ggggguuuuu", ""},
		"not enforced":                     {"enforcing_consecutive_5xx {}", "5555555555", ""},
		"local failures":                   {split, "uuuu5uuuucuuuuu", "consecutive_local_origin_failure"},
		"count only when split":            {"consecutive_local_origin_failure { value: 1 }", "uuuu", ""},
		"and then leave the others alone":  {split + gateway, "guuucg", "consecutive_gateway_failure"},
		"local failures, but not enforced": {split + "enforcing_consecutive_local_origin_failure {}", "uuuuuu", ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, 1, anyNumber+c.config)
			for i, letter := range c.outcomes {
				r.hosts[0].Observe(outcomes[letter])
				wantEqual(t, "ejected after "+c.outcomes[:i+1], r.hosts[0].Ejected(), c.rule != "" && i == len(c.outcomes)-1)
			}
			if c.rule != "" {
				r.wantStats(map[string]int{"detected_" + c.rule: 1, "enforced_" + c.rule: 1, "enforced_total": 1, "active": 1})
				wantEqual(t, "changes", r.changes.Load(), 1)
			}
		})
	}
}

func TestEnforcingPercentage(t *testing.T) {
	r := start(t, 1, anyNumber+oneError+"enforcing_consecutive_5xx { value: 30 }")
	r.detector.log = slog.New(slog.DiscardHandler)
	for range 5000 {
		r.hosts[0].Observe(serverError)
		r.hosts[0].CheckPassed()
	}
	r.wantStats(map[string]int{"detected_consecutive_5xx": 5000, "consecutive_5xx": 5000, "total": 5000})
	// The standard deviation is 32.
	if enforced := r.stat("enforced_total"); enforced < 1200 || enforced > 1800 {
		t.Errorf("%d of 5000 were enforced, want about 1500", enforced)
	}
}

func TestMaxEjectionPercent(t *testing.T) {
	for _, c := range []struct {
		hosts   int
		config  string
		ejected int
	}{
		{9, "", 0},
		{10, "", 1},
		{3, "always_eject_one_host { value: true }", 1},
		{4, "max_ejection_percent { value: 50 }", 2},
		{5, "max_ejection_percent { value: 50 } always_eject_one_host { value: true }", 2},
		{3, anyNumber, 3},
	} {
		r := start(t, c.hosts, oneError+c.config)
		var requests sync.WaitGroup
		for _, h := range r.hosts {
			requests.Go(func() { h.Observe(serverError) })
		}
		requests.Wait()
		r.wantStats(map[string]int{"active": c.ejected, "overflow": c.hosts - c.ejected})
	}
}

// timeOut ejects the first host, and returns how long it stays out.
func (r *rig) timeOut() time.Duration {
	began := time.Now()
	for r.hosts[0].Observe(serverError); r.hosts[0].Ejected() && time.Since(began) < time.Hour; {
		sleep(time.Second)
	}
	return time.Since(began)
}

func TestEjectionTimeGrowsAndDecays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, 1, anyNumber+oneError+"max_ejection_time { seconds: 100 }")
		for _, want := range []time.Duration{30, 60, 90, 100, 100, 100} {
			wantEqual(t, "ejection", r.timeOut(), want*time.Second)
		}
		wantEqual(t, "changes", r.changes.Load(), 12)
		// The multiplier stopped at five, and each interval in service takes one off.
		sleep(40 * time.Second)
		wantEqual(t, "ejection after four intervals", r.timeOut(), 60*time.Second)
		sleep(time.Hour + 4*time.Second)
		wantEqual(t, "ejection between two sweeps", r.timeOut(), 36*time.Second)
		r.wantStats(map[string]int{"active": 0, "enforced_total": 8})
	})
}

func TestJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, 1, anyNumber+oneError+`interval { seconds: 1 } base_ejection_time { seconds: 5 }
			max_ejection_time { seconds: 5 } max_ejection_time_jitter { seconds: 10 }`)
		shortest, longest := time.Hour, time.Duration(0)
		for range 60 {
			out := r.timeOut()
			shortest, longest = min(shortest, out), max(longest, out)
		}
		if shortest < 5*time.Second || longest > 15*time.Second || longest-shortest < 4*time.Second {
			t.Errorf("ejections went from %v to %v", shortest, longest)
		}
	})
}

func TestRates(t *testing.T) {
	const percentage = "enforcing_success_rate {} enforcing_failure_percentage { value: 100 } "
	const localPercentage = "enforcing_local_origin_success_rate {} enforcing_failure_percentage_local_origin { value: 100 } "
	for name, c := range map[string]struct {
		config   string
		attempts int
		failure  Outcome
		// failures has an entry for each host.
		failures      []int
		ejected, rule string
	}{
		"success rate":            {"", 100, serverError, []int{0, 50, 0, 0, 0}, "[1]", "success_rate"},
		"too few hosts":           {"", 100, serverError, []int{0, 50, 0, 0}, "[]", ""},
		"too few requests":        {"", 99, serverError, []int{0, 50, 0, 0, 0}, "[]", ""},
		"a wider margin":          {"success_rate_stdev_factor { value: 2100 }", 100, serverError, []int{0, 50, 0, 0, 0}, "[]", ""},
		"all alike":               {"success_rate_stdev_factor {}", 103, serverError, []int{7, 7, 7, 7, 7, 7, 7}, "[]", ""},
		"a smaller quorum":        {"success_rate_minimum_hosts { value: 2 } success_rate_request_volume { value: 4 } success_rate_stdev_factor { value: 900 }", 4, serverError, []int{1, 0}, "[0]", "success_rate"},
		"local failures, unsplit": {"", 100, unanswered, []int{0, 50, 0, 0, 0}, "[1]", "success_rate"},
		"local success rate":      {split, 100, unanswered, []int{0, 50, 0, 0, 0}, "[1]", "local_origin_success_rate"},
		"failure percentage":      {percentage, 100, serverError, []int{84, 85, 100, 0, 0}, "[1 2]", "failure_percentage"},
		"is off by default":       {"", 50, serverError, []int{50, 0, 0, 0, 0}, "[]", ""},
		"its own quorum":          {percentage + "failure_percentage_minimum_hosts { value: 1 } failure_percentage_request_volume { value: 10 } failure_percentage_threshold { value: 20 }", 10, serverError, []int{2}, "[0]", "failure_percentage"},
		"local percentage":        {split + localPercentage, 50, unanswered, []int{0, 0, 0, 0, 45}, "[4]", "local_origin_failure_percentage"},
		"two rules eject once":    {"enforcing_failure_percentage { value: 100 }", 100, serverError, []int{100, 0, 0, 0, 0}, "[0]", "success_rate"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := start(t, len(c.failures), anyNumber+noStreaks+c.config)
				for i, failures := range c.failures {
					repeat(r.hosts[i], c.failure, failures)
					repeat(r.hosts[i], succeeded, c.attempts-failures)
				}
				sleep(9 * time.Second)
				wantEqual(t, "ejected before the sweep", r.ejected(), "[]")
				sleep(time.Second)
				wantEqual(t, "ejected", r.ejected(), c.ejected)
				ejections := int(r.changes.Load())
				r.wantStats(map[string]int{"enforced_" + c.rule: ejections, "active": ejections, "enforced_total": ejections})
				sleep(30 * time.Second)
				wantEqual(t, "ejected in the end", r.ejected(), "[]")
			})
		})
	}
}

func TestRatesAreShownForOneInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, 5, noStreaks)
		repeat(r.hosts[0], serverError, 100)
		for _, h := range r.hosts {
			repeat(h, succeeded, 100)
		}
		sleep(10 * time.Second)
		rate, local := r.hosts[0].SuccessRates()
		wantEqual(t, "rates", [2]Rate{rate, local}, [2]Rate{{50, true}})
		threshold, _ := r.detector.EjectionThresholds()
		wantEqual(t, "threshold", math.Round(threshold.Percent), 52)
		sleep(10 * time.Second)
		rate, _ = r.hosts[0].SuccessRates()
		threshold, _ = r.detector.EjectionThresholds()
		wantEqual(t, "known an interval later", rate.Known || threshold.Known, false)
	})
}

func TestPassedCheckEndsAnEjection(t *testing.T) {
	r := start(t, 1, anyNumber+"interval { seconds: 3600 }")
	h := r.hosts[0]
	repeat(h, serverError, 9)
	h.CheckPassed()
	h.CheckPassed()
	wantEqual(t, "changes", r.changes.Load(), 2)
	repeat(h, serverError, 4)
	wantEqual(t, "ejected for errors from before its return", h.Ejected(), false)

	h = start(t, 1, anyNumber+"interval { seconds: 3600 } successful_active_health_check_uneject_host {}").hosts[0]
	repeat(h, serverError, 5)
	h.CheckPassed()
	wantEqual(t, "ejected where that is off", h.Ejected(), true)
}

func TestHostsThatLeave(t *testing.T) {
	r := start(t, 3, oneError+"always_eject_one_host { value: true }")
	r.hosts[0].Observe(serverError)
	r.hosts[0].Stop()
	r.hosts[0].Stop()
	r.hosts[0].CheckPassed()
	r.hosts[1].Stop()
	r.hosts[1].Observe(serverError)
	wantEqual(t, "active", r.stat("active"), 0)
	r.hosts[2].Observe(serverError)
	r.wantStats(map[string]int{"active": 1, "overflow": 0})
	r.resource.Release()
	r.hosts[2].Stop()
	wantEqual(t, "active after the release", r.stat("active"), 0)
}

func TestSuccessor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := start(t, 1, anyNumber+oneError)
		old.hosts[0].Observe(serverError)
		sleep(10 * time.Second)
		same, other := start(t, 1, anyNumber+oneError), start(t, 1, oneError)
		same.hosts[0].Inherit(old.hosts[0])
		other.hosts[0].Inherit(old.hosts[0])
		wantEqual(t, "ejected under other rules", other.ejected(), "[]")
		wantEqual(t, "active", same.stat("active"), 1)
		wantEqual(t, "the rest of the ejection", same.timeOut(), 20*time.Second)
		wantEqual(t, "the next", same.timeOut(), 60*time.Second)
	})
}

func TestOutcomes(t *testing.T) {
	answered := func(contentType string, status int, grpcStatus string) Outcome {
		req, resp := message.NewRequest(t.Context(), "POST", "a", "/"), message.NewResponse(status)
		req.Header.Add("content-type", contentType)
		if grpcStatus != "" {
			resp.Header.Add("grpc-status", grpcStatus)
		}
		return Answered(req, resp)
	}
	for want, statuses := range map[Outcome][]int{succeeded: {101, 200, 429, 499, 600}, serverError: {500, 501, 505, 599}, gatewayError: {502, 503, 504}} {
		for _, status := range statuses {
			wantEqual(t, fmt.Sprint("status ", status), answered("text/plain", status, "14"), want)
			wantEqual(t, fmt.Sprint("gRPC call with status ", status), answered("application/grpc", status, ""), want)
		}
	}
	for want, statuses := range map[Outcome][]string{
		succeeded:    {"0", "1", "3", "5", "6", "7", "8", "9", "10", "11", "16"},
		serverError:  {"2", "12", "13", "15", "17", "-1", "x"},
		gatewayError: {"4", "14"},
	} {
		for _, status := range statuses {
			wantEqual(t, "gRPC status "+status, answered("application/grpc", 200, status), want)
		}
	}
	upstream := func(reason message.ResetReason) error { return &message.UpstreamError{Reason: reason} }
	for want, errs := range map[Outcome][]error{
		unanswered: {
			upstream(message.ConnectFailure), upstream(message.ConnectTimeout), upstream(message.ConnectionTerminated),
			upstream(message.RemoteReset), upstream(message.ProtocolError), message.RouteTimeout, message.PerTryTimeout,
		},
		ignored: {
			upstream(message.Overflow), upstream(message.LocalStreamReset), message.ErrClientClosed,
			message.ErrClientReset, message.IdleTimeout, message.RequestTimeout, errors.New("a broken upload"),
		},
	} {
		for _, err := range errs {
			wantEqual(t, err.Error(), Failed(err), want)
		}
	}
}

func TestObserveDoesNotAllocate(t *testing.T) {
	h := start(t, 1, split).hosts[0]
	req, resp := message.NewRequest(t.Context(), "GET", "a", "/"), message.NewResponse(200)
	wantEqual(t, "allocations", testing.AllocsPerRun(100, func() {
		h.Observe(Answered(req, resp))
		h.Observe(gatewayError)
	}), 0)
}

func TestConfiguration(t *testing.T) {
	resource := compiletest.NewResource(t)
	s := resource.Scope()
	h := Compile(s, nil, stats.Scope{}, s.Log()).Watch("", nil)
	repeat(h, serverError, 10)
	h.CheckPassed()
	h.Inherit(nil)
	h.Stop()
	wantEqual(t, "ejected without a detector", h.Ejected(), false)

	long := compileConfig(s, compiletest.Parse(t, &clusterv3.OutlierDetection{}, "base_ejection_time { seconds: 600 }"))
	wantEqual(t, "default maximum", long.maxTime, 10*time.Minute)
	compileConfig(s, compiletest.Parse(t, &clusterv3.OutlierDetection{}, "max_ejection_time { seconds: 29 }"))
	compiletest.WantProblem(t, resource, "29s is less than base_ejection_time")
	if _, err := support.NewChecker(Tables()); err != nil {
		t.Error(err)
	}
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// patient is a server whose answers a test decides.
type patient struct {
	net.Addr
	// failsChecks and failsRequests give a 500. Checks get no answer once stallsChecks is set.
	failsChecks, failsRequests, stallsChecks atomic.Bool
	arrivals                                 atomic.Int32
}

func startPatient(t *testing.T) *patient {
	p, server := new(patient), newServer(t)
	usual := server.Config.Handler
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		p.arrivals.Add(1)
		switch isCheck := req.URL.Path == "/health"; {
		case isCheck && p.stallsChecks.Load():
			<-req.Context().Done()
		case isCheck && p.failsChecks.Load(), !isCheck && p.failsRequests.Load():
			w.WriteHeader(http.StatusInternalServerError)
		default:
			usual.ServeHTTP(w, req)
		}
	})
	server.Start()
	p.Addr = server.Listener.Addr()
	return p
}

func httpChecks(path string) string {
	return checks(fmt.Sprintf("http_health_check { path: %q }", path), "nanos: 5000000")
}

func (r *rig) awaitStat(name string, want int) {
	r.t.Helper()
	r.eventually(fmt.Sprint(name, " is ", want), func() bool { return r.stat(name) == want })
}

func TestChecksDecideWhoGetsRequests(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startPatient(t), startPatient(t)
	b.failsChecks.Store(true)
	r.push(httpChecks("/health") + "load_assignment {" + listing(a.Addr, b.Addr) + "}")
	r.wantOnly(a.Addr)

	b.failsChecks.Store(false)
	r.awaitStat("membership_healthy", 2)
	r.wantOnly(a.Addr, b.Addr)

	a.failsChecks.Store(true)
	r.awaitStat("upstream_cx_active", 1)
	r.wantOnly(b.Addr)
}

func TestARemovedEndpointLingersUntilItFails(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startPatient(t), startPatient(t)
	r.pushEDS(httpChecks("/health"))
	r.assign(a.Addr, b.Addr)
	r.awaitStat("membership_healthy", 2)

	r.assign(b.Addr)
	r.wantOnly(a.Addr, b.Addr)
	if hosts := r.manager.Status().GetClusterStatuses()[0].GetHostStatuses(); !hosts[1].GetHealthStatus().GetPendingDynamicRemoval() {
		t.Errorf("hosts = %v, want the second pending removal", hosts)
	}
	a.failsChecks.Store(true)
	r.awaitStat("membership_total", 1)
	r.wantOnly(b.Addr)

	// One that is listed again is no longer at risk.
	r.assign()
	r.assign(b.Addr)
	b.failsChecks.Store(true)
	r.awaitStat("membership_healthy", 0)
	r.wantStats(map[string]int{"membership_total": 1})
}

func TestIgnoreHealthOnHostRemoval(t *testing.T) {
	r := newDiscoveryRig(t)
	r.pushEDS(httpChecks("/health") + "ignore_health_on_host_removal: true")
	r.assign(startPatient(t).Addr)
	r.awaitStat("membership_healthy", 1)
	r.assign()
	r.wantStats(map[string]int{"membership_total": 0, "health_check.healthy": 0})
}

func TestNewEndpointsNeedNotCausePanic(t *testing.T) {
	for config, wantPanics := range map[string]int{"": 1, "common_lb_config { ignore_new_hosts_until_first_hc: true }": 0} {
		r, old, first, second := newDiscoveryRig(t), startPatient(t), startPatient(t), startPatient(t)
		first.stallsChecks.Store(true)
		second.stallsChecks.Store(true)
		r.pushEDS(httpChecks("/health") + config)
		r.assign(old.Addr)
		r.awaitStat("membership_healthy", 1)
		r.assign(old.Addr, first.Addr, second.Addr)
		r.get("/")
		r.wantStats(map[string]int{"lb_healthy_panic": wantPanics, "membership_healthy": 1})
	}
}

func TestANewVersionKeepsTheResultsOfChecks(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startPatient(t), startPatient(t)
	endpoints := "load_assignment {" + listing(a.Addr, b.Addr) + "}"
	b.failsChecks.Store(true)
	r.push(httpChecks("/health") + endpoints)

	// With no check answered, only what it inherits can warm the next version.
	a.stallsChecks.Store(true)
	b.stallsChecks.Store(true)
	r.push(httpChecks("/health") + endpoints + "lb_policy: RANDOM")
	r.wantOnly(a.Addr)
	r.wantStats(map[string]int{"membership_healthy": 1, "health_check.healthy": 1})

	r.push(httpChecks("/other") + endpoints)
	r.wantStats(map[string]int{"membership_healthy": 2, "health_check.healthy": 2})
}

func TestOnePassClearsAnInheritedFailure(t *testing.T) {
	r, a := newDiscoveryRig(t), startPatient(t)
	hourly := checks(`http_health_check { path: "/health" }`, "seconds: 3600")
	config := strings.Replace(hourly, "healthy_threshold { value: 1 }", "healthy_threshold { value: 3 }", 1) + at(a.Addr)
	a.failsChecks.Store(true)
	r.push(config)
	r.wantStats(map[string]int{"membership_healthy": 0})

	// The new version may have mended what was wrong, such as the cluster's TLS.
	a.failsChecks.Store(false)
	r.push(config + "lb_policy: RANDOM")
	r.awaitStat("membership_healthy", 1)
}

const ejectAtOnce = " outlier_detection { consecutive_5xx { value: 1 } max_ejection_percent { value: 50 } base_ejection_time { seconds: 3600 } } "

func TestAnEjectionOutlivesUpdates(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startPatient(t), startPatient(t)
	endpoints := "load_assignment {" + listing(a.Addr, b.Addr) + "}"
	b.failsRequests.Store(true)
	r.push(ejectAtOnce + endpoints)
	r.get("/")
	r.get("/")
	r.wantOnly(a.Addr)

	r.push(ejectAtOnce + endpoints + "lb_policy: RANDOM")
	r.wantStats(map[string]int{"membership_healthy": 1, "outlier_detection.ejections_active": 1})
	r.wantOnly(a.Addr)
}

func TestAResponseThatIsCutShortEjects(t *testing.T) {
	for _, protocol := range []string{useHTTP1, useHTTP2} {
		r := newDiscoveryRig(t)
		r.push(ejectAtOnce + withHTTP(protocol) + "load_assignment {" + listing(startServer(t), startServer(t)) + "}")
		// As in Envoy, the endpoint is not blamed for a stream that outlasts the route's timeout.
		for _, cause := range []error{message.RouteTimeout, message.IdleTimeout, context.Canceled} {
			req := r.request("/stream")
			resp, err := r.manager.Handler("up").RoundTrip(req)
			check(t, err)
			req.Cancel(cause)
			if _, err := bodyOf(resp, nil); !errors.Is(err, cause) {
				t.Errorf("err = %v, want %v", err, cause)
			}
		}
		r.wantStats(map[string]int{"membership_healthy": 2})

		if _, err := r.send(r.request("/cut")); err == nil {
			t.Error("the response came whole")
		}
		r.wantStats(map[string]int{"membership_healthy": 1})
	}
}

func TestFailedDialsEject(t *testing.T) {
	r, a := newDiscoveryRig(t), startServer(t)
	r.push(ejectAtOnce + "load_assignment {" + listing(a, &net.UnixAddr{Net: "unix", Name: t.TempDir() + "/none"}) + "}")
	failures := 0
	for range 6 {
		if conn, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{}); err != nil {
			failures++
		} else {
			conn.Close()
		}
	}
	if failures != 1 {
		t.Errorf("%d dials failed, want 1", failures)
	}
}

func TestCloseConnectionsOnHostHealthFailureEndsStreams(t *testing.T) {
	for _, protocol := range []string{useHTTP1, useHTTP2} {
		r, a := newDiscoveryRig(t), startPatient(t)
		r.push("close_connections_on_host_health_failure: true" + withHTTP(protocol) + httpChecks("/health") + at(a.Addr))
		resp, err := r.manager.Handler("up").RoundTrip(r.request("/stream"))
		check(t, err)
		a.failsChecks.Store(true)
		if _, err := bodyOf(resp, nil); err == nil {
			t.Error("the stream ended in good order")
		}
		r.awaitStat("upstream_cx_active", 0)
	}
}

func TestCloseConnectionsOnHostHealthFailure(t *testing.T) {
	for _, closes := range []bool{false, true} {
		r, a := newDiscoveryRig(t), startPatient(t)
		r.push(fmt.Sprintf("close_connections_on_host_health_failure: %v %s load_assignment { %s }", closes, httpChecks("/health"), listing(a.Addr)))
		conn, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
		check(t, err)
		a.failsChecks.Store(true)
		r.awaitStat("membership_healthy", 0)
		r.manager.Status() // waits for the change to be complete

		_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		if errors.Is(err, net.ErrClosed) != closes {
			t.Errorf("with the option %v, a write gave %v", closes, err)
		}
		conn.Close()
	}
}

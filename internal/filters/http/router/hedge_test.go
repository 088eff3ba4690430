package router_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

const hedging = `hedge_policy { hedge_on_per_try_timeout: true }`

func TestHedging(t *testing.T) {
	const retries = `retry_policy { retry_on: "5xx" per_try_timeout { seconds: 2 } }`
	const hedged = hedging + retries
	tests := []struct {
		name, action, header string
		script               []step
		status, seconds      int
		events               string
	}{
		{"the first answers in time", hedged, "", []step{after(time.Second, answer(200))}, 200, 1, ""},
		{"the first wins late", hedged, "", []step{after(3*time.Second, answer(200)), slow}, 200, 3, "retry"},
		{"the second wins", hedged, "", []step{slow, answer(201)}, 201, 2, "retry retry_success"},
		{"a late failure waits for the second", hedged, "", []step{after(3*time.Second, answer(503)), after(1500*time.Millisecond, answer(201))}, 201, 3, "retry retry_success"},
		{"a failed second waits for the first", hedged, "", []step{after(5*time.Second, answer(200)), answer(503)}, 200, 5, "retry retry_limit_exceeded"},
		{"both fail", hedged, "", []step{after(5*time.Second, answer(502)), answer(503)}, 502, 5, "retry retry_limit_exceeded"},
		{"an early failure is retried", hedged, "", []step{answer(503), answer(201)}, 201, 0, "retry retry_success"},
		{"the route's timeout ends both", hedged, "", []step{slow}, 504, 15, "retry retry_limit_exceeded timeout"},
		{"nothing to retry on", hedging + `retry_policy { per_try_timeout { seconds: 2 } }`, "", []step{after(5*time.Second, answer(200))}, 200, 5, ""},
		{"on by header", retries, "true", []step{after(3*time.Second, answer(200)), slow}, 200, 3, "retry"},
		{"off by header", hedged, "false", []step{after(3*time.Second, answer(200)), after(1500*time.Millisecond, answer(201))}, 201, 3, "per_try_timeout retry retry_success"},
		{"an idle attempt is given up", hedging + `retry_policy { retry_on: "5xx" per_try_timeout { seconds: 9 } per_try_idle_timeout { seconds: 1 } }`,
			"", []step{slow, answer(201)}, 201, 1, "per_try_idle_timeout retry retry_success"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, config{action: tt.action}, tt.script...)
				req := f.request()
				if tt.header != "" {
					req.Header.Add("x-envoy-hedge-on-per-try-timeout", tt.header)
				}
				if got, _ := f.do(req); got.status != tt.status || int(got.elapsed/time.Second) != tt.seconds {
					t.Errorf("outcome = %+v, want %d after %d s", got, tt.status, tt.seconds)
				}
				f.wantEvents(tt.events)
			})
		})
	}
}

func TestEveryHedgedAttemptHasTheBody(t *testing.T) {
	for winner, delays := range map[string][2]time.Duration{"first": {3 * time.Second, time.Hour}, "second": {time.Hour, 0}} {
		synctest.Test(t, func(t *testing.T) {
			from := func(host string, delay time.Duration) step {
				return func(req *message.Request) (*message.Response, error) {
					req.Info.Upstream.Host = host
					resp, err := echo(req)
					if err != nil {
						return nil, err
					}
					return after(delay, func(*message.Request) (*message.Response, error) { return resp, nil })(req)
				}
			}
			f := newFixture(t, config{host: hedging + `retry_policy { retry_on: "5xx" per_try_timeout { seconds: 2 } }`}, from("first", delays[0]), from("second", delays[1]))
			req := f.request()
			body := newSlowBody(req, "abc", time.Second)
			body.trailer = new(message.Header)
			body.trailer.Add("sum", "3")
			req.Body = body
			got, headers := f.do(req)
			if got.body != "abc" || !strings.Contains(strings.Join(headers, ","), "sum: 3") || req.Info.Upstream.Host != winner || req.Info.Upstream.Attempts != 2 {
				t.Errorf("outcome = %+v with %q from %+v, want the %s", got, headers, req.Info.Upstream, winner)
			}
		})
	}
}

package router_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

func retryOn(conditions, fields string) config {
	return config{action: fmt.Sprintf(`retry_policy { retry_on: %q %s }`, conditions, fields)}
}

func TestRetryConditions(t *testing.T) {
	outcomes := map[string]step{
		"200": answer(200), "409": answer(409), "418": answer(418), "500": answer(500), "503": answer(503),
		"marked":     answer(200, "x-again: yes"),
		"limited":    answer(503, "x-envoy-ratelimited: true"),
		"connect":    reset(message.ConnectFailure, false),
		"no-connect": reset(message.ConnectTimeout, false),
		"unsent":     reset(message.ConnectionTerminated, false),
		"closed":     reset(message.ConnectionTerminated, true),
		"refused":    reset(message.RefusedStream, true),
		"overflow":   reset(message.Overflow, false),
		"unhealthy":  fail(message.ErrNoHealthyUpstream),
		"slow":       slow,
		"local": func(req *message.Request) (*message.Response, error) {
			return message.LocalReply(req, 503, "", ""), nil
		},
	}
	for _, status := range []string{"0", "1", "4", "8", "13", "14"} {
		outcomes["grpc"+status] = answer(200, "grpc-status: "+status)
	}
	const resets = "connect no-connect unsent closed refused slow"
	const fields = `per_try_timeout { seconds: 1 } retriable_status_codes: 418 retriable_headers { name: "x-again" exact_match: "yes" }`
	for conditions, retried := range map[string]string{
		"":                                   "",
		"5xx":                                "500 503 " + resets,
		"gateway-error":                      "503 " + resets,
		"reset":                              resets,
		"reset-before-request":               "connect no-connect unsent",
		"connect-failure":                    "connect no-connect",
		"refused-stream":                     "refused",
		"retriable-4xx":                      "409",
		"retriable-status-codes":             "418",
		"retriable-headers":                  "marked",
		"envoy-ratelimited":                  "limited",
		"cancelled, deadline-exceeded":       "grpc1 grpc4",
		"internal,resource-exhausted":        "grpc8 grpc13",
		"unavailable":                        "grpc14",
		"http3-post-connect-failure,unknown": "",
	} {
		inBubble(t, conditions, func(t *testing.T) {
			f := newFixture(t, retryOn(conditions, fields))
			for name, first := range outcomes {
				f.script, f.attempts = []step{first, answer(200)}, 0
				f.do(f.request())
				if got, want := f.attempts == 2, slices.Contains(strings.Fields(retried), name); got != want {
					t.Errorf("%s: retried = %t", name, got)
				}
			}
		})
	}
}

func TestNumberOfAttempts(t *testing.T) {
	type list = []string
	onlyGET := retryOn("5xx", `retriable_request_headers { name: ":method" exact_match: "GET" } retriable_request_headers { name: "safe" }`)
	interim := func(req *message.Request) (*message.Response, error) {
		req.Interim(103, &message.Header{})
		return message.NewResponse(500), nil
	}
	tests := []struct {
		name              string
		config            config
		headers           list
		script            []step
		want              int
		wantFlags, events string
	}{
		{"one retry by default", retryOn("5xx", ""), nil, []step{answer(500)}, 2, "URX", "retry retry_limit_exceeded"},
		{"none", retryOn("5xx", "num_retries {}"), nil, []step{answer(500)}, 1, "URX", "retry_limit_exceeded"},
		{"until success", retryOn("5xx", "num_retries { value: 5 }"), nil, []step{answer(500), answer(500), answer(200)}, 3, "", "retry retry retry_success"},
		{"virtual host's policy", config{host: `retry_policy { retry_on: "5xx" }`}, nil, []step{answer(500), answer(200)}, 2, "", "retry retry_success"},
		{"by headers", config{}, list{"x-envoy-retry-on: 5xx", "x-envoy-max-retries: 2"}, []step{answer(500)}, 3, "URX", "retry retry retry_limit_exceeded"},
		{"gRPC by header", config{}, list{"x-envoy-retry-grpc-on: unavailable"}, []step{answer(200, "grpc-status: 14"), answer(200)}, 2, "", "retry retry_success"},
		{"codes by header", retryOn("retriable-status-codes", ""), list{"x-envoy-retriable-status-codes: x, 418"}, []step{answer(418), answer(200)}, 2, "", "retry retry_success"},
		{"names by header", retryOn("retriable-headers", ""), list{"x-envoy-retriable-header-names: X-A"}, []step{answer(200, "x-a: 1"), answer(200)}, 2, "", "retry retry_success"},
		{"request not retriable", onlyGET, nil, []step{answer(500)}, 1, "", ""},
		{"request retriable", onlyGET, list{"safe: 1"}, []step{answer(500), answer(200)}, 2, "", "retry retry_success"},
		{"after an interim reply", retryOn("5xx", ""), nil, []step{interim}, 1, "", ""},
		{"after any attempt was sent", retryOn("reset-before-request,retriable-4xx", "num_retries { value: 5 }"), nil,
			[]step{answer(409), reset(message.ConnectFailure, false)}, 2, "UF", "retry"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			f := newFixture(t, tt.config, tt.script...)
			req := f.request(tt.headers...)
			req.Interim = func(int, *message.Header) {}
			if got, _ := f.do(req); f.attempts != tt.want || got.flags != tt.wantFlags {
				t.Errorf("%d attempts with flags %q, want %d with %q", f.attempts, got.flags, tt.want, tt.wantFlags)
			}
			f.wantEvents(tt.events)
		})
	}
}

func TestLastResetIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, retryOn("reset", ""), reset(message.RemoteReset, true), reset(message.ConnectTimeout, false))
		if got, _ := f.do(f.request()); got.body != resetText+"retried and the latest reset reason: connection timeout" || got.flags != "UF,URX" {
			t.Errorf("got %+v", got)
		}
	})
}

func TestRetryCircuitBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, retryOn("5xx", ""), answer(500))
		f.script = append(f.script, func(*message.Request) (*message.Response, error) {
			if f.reserved != 1 {
				t.Errorf("%d retries are reserved during one", f.reserved)
			}
			return message.NewResponse(200), nil
		})
		if got, _ := f.do(f.request()); got.status != 200 {
			t.Errorf("with room: got %+v", got)
		}
		f.attempts, f.breakerOpen = 0, true
		if got, _ := f.do(f.request()); got != (outcome{status: 500, flags: "UO", details: "via_upstream"}) {
			t.Errorf("without room: got %+v", got)
		}
	})
}

func TestClusterRemovedBeforeRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, retryOn("5xx", ""))
		f.script = []step{func(*message.Request) (*message.Response, error) {
			f.removed = true
			return message.NewResponse(500), nil
		}}
		if got, _ := f.do(f.request()); got.flags != "UH" || f.attempts != 1 {
			t.Errorf("got %+v after %d attempts", got, f.attempts)
		}
	})
}

func TestEachAttemptStartsFromTheSameHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var seen [][]string
		var first *message.Request
		inject := func(req *message.Request) (*message.Response, error) {
			first = req
			req.Header.AddField(message.Field{Name: "authorization", Value: "first upstream's", Secrecy: message.Credential})
			return message.NewResponse(503), nil
		}
		// The shortest back-off keeps the waits below a millisecond, so they add up to less than two.
		cfg := retryOn("5xx", `num_retries { value: 2 } per_try_timeout { seconds: 10 }
			retry_back_off { base_interval { nanos: 1 } max_interval { nanos: 1 } }`)
		cfg.host = `include_request_attempt_count: true include_attempt_count_in_response: true include_is_timeout_retry_header: true`
		f := newFixture(t, cfg, record(&seen, inject), record(&seen, slow), record(&seen, answer(200)))
		req := f.request("a: 1")
		_, headers := f.do(req)

		if seen[2][2] == "x-envoy-expected-rq-timeout-ms: 4999" {
			seen[2][2] = "x-envoy-expected-rq-timeout-ms: 5000"
		}
		want := [][]string{
			{"a: 1", "x-envoy-expected-rq-timeout-ms: 10000", "x-envoy-attempt-count: 1"},
			{"a: 1", "x-envoy-is-timeout-retry: false", "x-envoy-expected-rq-timeout-ms: 10000", "x-envoy-attempt-count: 2"},
			{"a: 1", "x-envoy-is-timeout-retry: true", "x-envoy-expected-rq-timeout-ms: 5000", "x-envoy-attempt-count: 3"},
		}
		if !slices.EqualFunc(seen, want, slices.Equal) {
			t.Errorf("the upstream saw %q, want %q", seen, want)
		}
		if !slices.Contains(headers, "x-envoy-attempt-count: 3") || req.Header.Has("authorization") || first.Err() == nil {
			t.Errorf("response headers %q, request headers %q, first attempt ended with %v", headers, lines(&req.Header), first.Err())
		}
	})
}

func TestBackOff(t *testing.T) {
	const ms, s = time.Millisecond, time.Second
	const limited = `rate_limited_retry_back_off { max_interval { seconds: 8 }
		reset_headers { name: "Retry-After" } reset_headers { name: "x-reset" format: UNIX_TIMESTAMP } }`
	const bubbleEpoch = 946684800
	tests := []struct {
		name, fields string
		headers      []string
		// The last wait lies in this range, and reaches its upper half.
		from, to time.Duration
	}{
		{"first", "", nil, 0, 25 * ms},
		{"third", "num_retries { value: 3 }", nil, 0, 100 * ms},
		{"capped", "num_retries { value: 8 }", nil, 0, 250 * ms},
		{"configured", "num_retries { value: 3 } retry_back_off { base_interval { seconds: 1 } max_interval { seconds: 3 } }", nil, 0, 3 * s},
		{"retry-after", limited, []string{"retry-after: 4"}, 4 * s, 6 * s},
		{"too long, then a time", limited, []string{"retry-after: 9", fmt.Sprint("x-reset: ", bubbleEpoch+2)}, 2 * s, 3 * s},
		{"unusable", limited, []string{"retry-after: 9223372036854775807", "x-reset: 5"}, 0, 25 * ms},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			var longest time.Duration
			for range 40 {
				synctest.Test(t, func(t *testing.T) {
					var last time.Time
					var gap time.Duration
					f := newFixture(t, retryOn("5xx", tt.fields), func(req *message.Request) (*message.Response, error) {
						gap, last = time.Since(last), time.Now()
						return answer(503, tt.headers...)(req)
					})
					f.do(f.request())
					if longest = max(longest, gap); gap < tt.from || gap >= tt.to {
						t.Errorf("waited %v, want [%v, %v)", gap, tt.from, tt.to)
					}
				})
			}
			if longest < (tt.from+tt.to)/2 {
				t.Errorf("the longest wait was %v, in [%v, %v)", longest, tt.from, tt.to)
			}
		})
	}
}

func TestBackOffIsInterrupted(t *testing.T) {
	cfg := retryOn("5xx", `rate_limited_retry_back_off { reset_headers { name: "retry-after" } }`)
	inBubble(t, "by the route timeout", func(t *testing.T) {
		f := newFixture(t, cfg, answer(503, "retry-after: 60"))
		if got, _ := f.do(f.request()); got.status != 504 || got.elapsed != 15*time.Second {
			t.Errorf("got %+v", got)
		}
	})
	inBubble(t, "by the client", func(t *testing.T) {
		f := newFixture(t, cfg, answer(503, "retry-after: 60"))
		req := f.request()
		time.AfterFunc(time.Second, func() { req.Cancel(message.ErrClientReset) })
		if got, _ := f.do(req); !errors.Is(got.err, message.ErrClientReset) || got.elapsed != time.Second {
			t.Errorf("got %+v", got)
		}
	})
}

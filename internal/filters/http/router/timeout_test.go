package router_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

func TestTimeouts(t *testing.T) {
	const s = time.Second
	const perTry, idle = `retry_policy { per_try_timeout { seconds: 2 } }`, `retry_policy { per_try_idle_timeout { seconds: 2 } }`
	timedOut := func(details string, elapsed time.Duration) outcome {
		return outcome{status: 504, body: "upstream request timeout", flags: "UT", details: details, elapsed: elapsed}
	}
	passed := func(body string, elapsed time.Duration) outcome {
		return outcome{status: 200, body: body, details: "via_upstream", elapsed: elapsed}
	}
	// An upload takes a minute, which no timeout counts.
	upload := func(req *message.Request) { req.Body = newSlowBody(req, "ab", 30*s) }
	header := func(lines ...string) func(*message.Request) {
		return func(req *message.Request) { addHeaders(&req.Header, lines) }
	}
	tunnel := func(req *message.Request) { req.Method, req.Body = "CONNECT", newSlowBody(req, "", 0) }
	webSocket := func(req *message.Request) { req.Upgrade, req.Body = "WebSocket", newSlowBody(req, "", 0) }
	switched := func(req *message.Request) (*message.Response, error) {
		resp := message.NewResponse(101)
		resp.Body = newSlowBody(req, "ab", time.Hour)
		return resp, nil
	}
	stayedOpen := outcome{status: 101, body: "ab", details: "via_upstream", elapsed: 2 * time.Hour}
	tests := []struct {
		name, action string
		prepare      func(*message.Request)
		upstream     step
		want         outcome
		wantEvents   string
	}{
		{"default", "", nil, slow, timedOut("response_timeout", 15*s), "timeout"},
		{"off", "timeout {}", nil, slow, passed("", time.Hour), ""},
		{"after an upload", "", upload, drain(slow), timedOut("response_timeout", 75*s), "timeout"},
		{"whole body received but unread", "", func(req *message.Request) {
			upload(req)
			req.Info.RequestEnded.Store(true)
		}, slow, timedOut("response_timeout", 15*s), "timeout"},
		{"by header", "", header("x-envoy-upstream-rq-timeout-ms: 1000"), slow, timedOut("response_timeout", s), "timeout"},
		{"alternative response", "", header("x-envoy-upstream-rq-timeout-alt-response: 1"), slow,
			outcome{status: 204, flags: "UT", details: "response_timeout", elapsed: 15 * s}, "timeout"},
		{"cuts the response", "", nil, dribble("abc", 10*s),
			outcome{status: 200, body: "a", details: "via_upstream", err: message.RouteTimeout, elapsed: 15 * s}, ""},
		{"tunnel", "", tunnel, drain(dribble("ab", time.Hour)), passed("ab", 2*time.Hour), ""},
		{"tunnel with per-try timeout", perTry, tunnel, drain(after(time.Minute, dribble("a", time.Hour))), passed("a", 61*time.Minute), ""},
		{"WebSocket handshake", "", webSocket, slow, timedOut("response_timeout", 15*s), "timeout"},
		{"WebSocket handshake per try", perTry, webSocket, slow, timedOut("upstream_per_try_timeout", 2*s), "per_try_timeout"},
		{"open WebSocket", "", webSocket, switched, stayedOpen, ""},
		{"open WebSocket with per-try timeout", perTry, webSocket, switched, stayedOpen, ""},
		{"open WebSocket with per-try idle timeout", idle, webSocket, switched, stayedOpen, ""},
		{"per try", perTry, nil, slow, timedOut("upstream_per_try_timeout", 2*s), "per_try_timeout"},
		{"per try after an upload", perTry, upload, drain(slow), timedOut("upstream_per_try_timeout", 62*s), "per_try_timeout"},
		{"per try stops at the headers", perTry, nil, dribble("ab", 5*s), passed("ab", 10*s), ""},
		{"idle before the headers", idle, nil, slow, timedOut("upstream_per_try_idle_timeout", 2*s), "per_try_idle_timeout"},
		{"idle is put off by data", idle, nil, dribble("abcde", s), passed("abcde", 5*s), ""},
		{"the client's idle timeout", idle, func(req *message.Request) { req.SetIdleTimeout(s, time.Now()) }, slow,
			outcome{err: message.IdleTimeout, elapsed: s}, ""},
		{"route timeout is never retried", `retry_policy { retry_on: "5xx" }`, nil, slow, timedOut("response_timeout", 15*s), "timeout"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			f := newFixture(t, config{action: tt.action}, tt.upstream)
			req := f.request()
			if tt.prepare != nil {
				tt.prepare(req)
			}
			if got, _ := f.do(req); got != tt.want {
				t.Errorf("got %+v\nwant %+v", got, tt.want)
			}
			f.wantEvents(tt.wantEvents)
		})
	}
}

func TestIdleResponseBodyIsAPerTryTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, config{action: `retry_policy { per_try_idle_timeout { seconds: 2 } }`}, dribble("a", 5*time.Second))
		got, _ := f.do(f.request())
		if !errors.Is(got.err, message.PerTryTimeout) || errors.Is(got.err, message.IdleTimeout) || got.elapsed != 2*time.Second {
			t.Errorf("got %+v", got)
		}
		f.wantEvents("per_try_idle_timeout")
	})
}

// lateEnd lets the request's body end at a moment of the test's choosing.
func lateEnd(end *func(), respond step) step {
	return func(req *message.Request) (*message.Response, error) {
		body := req.Body
		*end = func() { _, _ = message.ReadAll(body, 10) }
		return respond(req)
	}
}

func TestBodyThatEndsLate(t *testing.T) {
	for name, action := range map[string]string{"plain": "", "forked": `retry_policy { retry_on: "retriable-4xx" }`} {
		for outcome, respond := range map[string]step{"failure": reset(message.RemoteReset, true), "headers": answer(200), "body": dribble("a", 0)} {
			inBubble(t, name+" leaves the next request alone after "+outcome, func(t *testing.T) {
				var end func()
				f := newFixture(t, config{action: action}, lateEnd(&end, respond))
				req := f.request()
				req.Body = message.BytesBody([]byte("a"))
				f.do(req)
				req.Reset()
				end()
				if err := wait(req, time.Minute); err != nil {
					t.Errorf("the next request ended with: %v", err)
				}
			})
		}
		inBubble(t, name+" starts the timeout during the response", func(t *testing.T) {
			var end func()
			f := newFixture(t, config{action: action}, lateEnd(&end, dribble("a", time.Hour)))
			req := f.request()
			req.Body = message.BytesBody([]byte("a"))
			go func() {
				synctest.Wait()
				time.Sleep(time.Minute)
				end()
			}()
			if got, _ := f.do(req); !errors.Is(got.err, message.RouteTimeout) || got.elapsed != 75*time.Second {
				t.Errorf("got %+v", got)
			}
		})
	}
}

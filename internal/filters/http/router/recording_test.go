package router_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

// readBehind reads the body on another goroutine, as a codec does, and is not waited for.
func readBehind(next step) step {
	return func(req *message.Request) (*message.Response, error) {
		go func() { _, _ = message.ReadAll(req.Body, 1<<20) }()
		return next(req)
	}
}

func TestBodyReplay(t *testing.T) {
	const text = "abcdef" // A byte arrives each second.
	failAt := func(seconds float64) step {
		return readBehind(after(time.Duration(seconds*float64(time.Second)), answer(503)))
	}
	spoilTrailer := drain(func(req *message.Request) (*message.Response, error) {
		req.Body.Trailer().Set("sum", "spoilt")
		req.Body.Close()
		return message.NewResponse(503), nil
	})
	tests := []struct {
		name       string
		limit      int
		failures   []step
		wantStatus int
		wantEvents string
	}{
		{"read in full", 6, []step{spoilTrailer}, 200, "retry retry_success"},
		{"reader still blocked", 6, []step{failAt(2.5)}, 200, "retry retry_success"},
		{"two readers still blocked", 6, []step{failAt(2.1), failAt(0.1)}, 200, "retry retry retry_success"},
		{"beyond the limit", 5, []step{drain(answer(503))}, 503, "retry_or_shadow_abandoned"},
		{"unread, so no limit applies", 1, []step{answer(503)}, 200, "retry retry_or_shadow_abandoned retry_success"},
		{"blocked reader passes the limit", 2, []step{failAt(2.5)}, 200, "retry retry_or_shadow_abandoned retry_success"},
		{"and there is no retry after that", 2, []step{failAt(2.5), drain(answer(502))}, 502, "retry retry_or_shadow_abandoned"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			f := newFixture(t, retryOn("5xx", "num_retries { value: 3 }"), append(tt.failures, echo)...)
			req := f.request()
			body := newSlowBody(req, text, time.Second)
			body.trailer = &message.Header{}
			body.trailer.Add("sum", "1")
			req.Body, req.Info.BufferLimit = body, tt.limit
			got, headers := f.do(req)
			if got.status != tt.wantStatus || (got.status == 200 && (got.body != text || !slices.Contains(headers, "sum: 1"))) {
				t.Errorf("got %+v with %q", got, headers)
			}
			f.wantEvents(tt.wantEvents)
		})
	}
}

func TestRouteBufferLimitWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := retryOn("5xx", "")
		cfg.host = "per_request_buffer_limit_bytes { value: 2 }"
		f := newFixture(t, cfg, drain(answer(503)), echo)
		req := f.request()
		req.Body = message.BytesBody([]byte("abc"))
		if got, _ := f.do(req); got.status != 503 {
			t.Errorf("got %+v", got)
		}
	})
}

func TestBodyStreamsWhileItIsRecorded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		readOne := func(wantReady bool) step {
			return func(req *message.Request) (*message.Response, error) {
				ready := req.Body.Ready()
				chunk, err := req.Body.Next()
				if ready != wantReady || string(chunk) != "a" || err != nil || req.Body.Ready() || time.Since(start) >= 2*time.Second {
					t.Errorf("ready %t, then %q, %v after %v", ready, chunk, err, time.Since(start))
				}
				return message.NewResponse(503), nil
			}
		}
		f := newFixture(t, retryOn("5xx", ""), readOne(false), readOne(true))
		req := f.request()
		req.Body = newSlowBody(req, "abc", time.Second)
		if f.do(req); f.attempts != 2 {
			t.Errorf("%d attempts, want 2", f.attempts)
		}
	})
}

func TestBrokenRequestBodyIsNotRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errBroken := errors.New("bad chunk")
		f := newFixture(t, retryOn("reset", ""), func(req *message.Request) (*message.Response, error) {
			_, _ = message.ReadAll(req.Body, 10)
			return nil, &message.UpstreamError{Reason: message.LocalStreamReset, Sent: true}
		})
		req := f.request()
		body := newSlowBody(req, "a", 0)
		body.end, req.Body = errBroken, body
		if got, _ := f.do(req); !errors.Is(got.err, errBroken) || f.attempts != 1 {
			t.Errorf("got %+v after %d attempts", got, f.attempts)
		}
	})
}

func TestOnlyTheLastAttemptClosesTheBody(t *testing.T) {
	for name, closeEarly := range map[string]bool{"before its response": true, "after its response": false} {
		inBubble(t, name, func(t *testing.T) {
			f := newFixture(t, retryOn("5xx", ""))
			req := f.request()
			body := newSlowBody(req, "a", time.Second)
			req.Upgrade, req.Body = "websocket", body
			var last message.Body
			refuse := func(attempt *message.Request) (*message.Response, error) {
				attempt.Body.Close()
				return message.NewResponse(503), nil
			}
			accept := func(attempt *message.Request) (*message.Response, error) {
				if body.closes != 0 {
					t.Error("the first attempt closed the client's body")
				}
				if last = attempt.Body; closeEarly {
					last.Close()
				}
				return message.NewResponse(101), nil
			}
			f.script = []step{refuse, accept}
			if f.do(req); !closeEarly {
				last.Close()
			}
			if body.closes != 1 {
				t.Errorf("the client's body was closed %d times, want once", body.closes)
			}
		})
	}
}

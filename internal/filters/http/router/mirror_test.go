package router_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
)

func TestMirrorFollowsTheBodyAtItsOwnPace(t *testing.T) {
	tests := []struct {
		name, limit string
		primary     step
		// The mirror waits for lag before it reads.
		lag       time.Duration
		cutShort  bool
		want      string
		wantError error
		events    []string
	}{
		{name: "in step", limit: "1", primary: echo, want: "abc"},
		{name: "after the original", limit: "3", primary: echo, lag: 10 * time.Second, want: "abc"},
		{name: "too far behind", limit: "2", primary: echo, lag: 10 * time.Second, wantError: replay.ErrFellBehind, events: []string{"retry_or_shadow_abandoned"}},
		{name: "past the route's timeout", limit: "3", primary: echo, lag: time.Hour, wantError: message.RouteTimeout, events: []string{"timeout"}},
		{name: "the client gives up", limit: "3", primary: echo, cutShort: true, wantError: message.ErrClientReset},
		{name: "the exchange ends first", limit: "3", primary: after(3*time.Second, answer(200)), wantError: message.ErrExchangeOver},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, config{host: `request_mirror_policies { cluster: "m" } request_body_buffer_limit { value: ` + tt.limit + ` }`}, tt.primary)
				var got []byte
				var err error
				f.mirror.script = []step{func(req *message.Request) (*message.Response, error) {
					if err = wait(req, tt.lag); err == nil {
						got, err = message.ReadAll(req.Body, 9)
					}
					if err != nil {
						return nil, err
					}
					return message.NewResponse(500), nil
				}}
				req := f.request()
				body := newSlowBody(req, "abc", time.Second)
				if req.Body = body; tt.cutShort {
					body.end = message.ErrClientReset
				}
				if outcome, _ := f.do(req); outcome.elapsed != 3*time.Second || (outcome.status != 200) != tt.cutShort {
					t.Errorf("the original's outcome = %+v", outcome)
				}
				req.Reset()
				time.Sleep(time.Minute)
				synctest.Wait()
				if !errors.Is(err, tt.wantError) || err == nil && string(got) != tt.want || !slices.Equal(f.mirror.events, tt.events) {
					t.Errorf("the mirror read %q, %v; events = %q", got, err, f.mirror.events)
				}
			})
		})
	}
}

func TestMirrorGetsABodyThatTheOriginalNeverSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, config{action: `request_mirror_policies { cluster: "m" }`}, func(req *message.Request) (*message.Response, error) {
			req.Body.Close()
			return reset(message.ConnectFailure, false)(req)
		})
		var got []byte
		f.mirror.script = []step{func(req *message.Request) (*message.Response, error) {
			got, _ = message.ReadAll(req.Body, 9)
			return message.NewResponse(200), nil
		}}
		req := f.request()
		req.Body = &perishableBody{message.BytesBody([]byte("abc"))}
		outcome, _ := f.do(req)
		if synctest.Wait(); outcome.status != 503 || string(got) != "abc" {
			t.Errorf("outcome = %+v, and the mirror read %q", outcome, got)
		}
	})
}

// perishableBody has nothing left once it is closed.
type perishableBody struct{ message.Body }

func (b *perishableBody) Close() { b.Body = message.BytesBody(nil) }

func TestAPanicOffTheChainEndsOnlyItsRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken := func(*message.Request) (*message.Response, error) { panic("broken filter") }
		f := newFixture(t, config{action: hedging + `request_mirror_policies { cluster: "m" } retry_policy { retry_on: "5xx" per_try_timeout { seconds: 2 } }`}, broken)
		f.mirror.script = []step{broken}
		got, _ := f.do(f.request())
		if synctest.Wait(); got.status != 500 || got.details != "internal_error" || f.mirror.attempts != 1 {
			t.Errorf("outcome = %+v, with %d copies", got, f.mirror.attempts)
		}
	})
}

package message

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func newTestRequest() *Request {
	req := new(Request)
	req.Reset()
	return req
}

// wantEnd waits for req to be cancelled, in a synctest bubble.
func wantEnd(t *testing.T, req *Request, after time.Duration, cause error) {
	t.Helper()
	began, ctx := time.Now(), req.Context()
	<-ctx.Done()
	if took := time.Since(began); took != after || !errors.Is(context.Cause(ctx), cause) || !errors.Is(req.Err(), cause) {
		t.Errorf("ended after %v with %v, want %v and %v", took, req.Err(), after, cause)
	}
}

func TestTheEarliestDeadlineThatStandsEndsTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req := newTestRequest()
		req.SetDeadline(MaxDurationTimeout, time.Now().Add(3*time.Second))
		req.SetDeadline(RequestTimeout, time.Now().Add(time.Second))
		req.SetDeadline(RouteTimeout, time.Now().Add(2*time.Second))
		req.SetDeadline(RequestTimeout, time.Time{})
		wantEnd(t, req, 2*time.Second, RouteTimeout)
	})
}

func TestTouchPutsOffTheIdleTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req := newTestRequest()
		req.SetIdleTimeout(time.Minute, time.Now())
		for range 5 {
			time.Sleep(59 * time.Second)
			req.Touch()
		}
		wantEnd(t, req, time.Minute, IdleTimeout)
	})
}

func TestADeadlineDoesNotReachTheNextRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req := newTestRequest()
		req.SetDeadline(RouteTimeout, time.Now().Add(time.Second))
		fork := req.Fork()
		req.Reset()
		wantEnd(t, fork, 0, ErrExchangeOver)

		req.SetDeadline(RouteTimeout, time.Now().Add(time.Hour))
		wantEnd(t, req, time.Hour, RouteTimeout)
	})
}

func TestAForkEndsAloneOrWithItsParent(t *testing.T) {
	req := newTestRequest()
	first, second := req.Fork(), req.Fork()
	first.Header.Add("authorization", "secret")
	first.Cancel(PerTryTimeout)
	if req.Err() != nil || second.Err() != nil || req.Header.Len()+second.Header.Len() != 0 {
		t.Error("one attempt changed the request, or another attempt")
	}
	req.Cancel(ErrClientReset)
	if !errors.Is(second.Err(), ErrClientReset) || !errors.Is(req.Fork().Err(), ErrClientReset) || !errors.Is(first.Err(), PerTryTimeout) {
		t.Errorf("causes = %v and %v", first.Err(), second.Err())
	}
}

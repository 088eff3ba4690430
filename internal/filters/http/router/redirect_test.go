package router_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

func TestARedirectLeavesTheFirstRoutesDeadlinesBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, config{action: "internal_redirect_policy {}"}, answer(302, "location: http://other.test/"))
		req := f.request()
		req.Info.Routes, req.Info.Conn = f.table, new(message.Conn)
		req.SetDeadline(message.MaxDurationTimeout, time.Now().Add(time.Second))
		got, _ := f.do(req)
		redirection, ok := errors.AsType[*route.Redirection](got.err)
		if !ok {
			t.Fatalf("outcome = %+v", got)
		}
		redirection.Follow(req)
		if err := wait(req, time.Hour); err != nil {
			t.Errorf("the new request ended with %v", err)
		}
	})
}

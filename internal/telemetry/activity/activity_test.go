package activity

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestSamplesCountEachRequestOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var log Log
		go log.Run(ctx)
		wantNext := func(what string, requests, serverErrors uint64) {
			t.Helper()
			time.Sleep(Interval)
			synctest.Wait()
			samples := log.Samples()
			if got := samples[len(samples)-1]; got.Requests != requests || got.ServerErrors != serverErrors {
				t.Errorf("%s: got %+v, want %d requests and %d errors", what, got, requests, serverErrors)
			}
		}
		scope := new(stats.Store).Root()
		total, statuses := scope.Counter("total"), scope.StatusClasses("rq")
		total.Inc()
		releaseOld, releaseNew := log.Follow(total, statuses), log.Follow(total, statuses)
		total.Inc()
		statuses.Count(503)
		wantNext("shared counters", 1, 1)

		releaseOld()
		total.Reset()
		total.Inc()
		wantNext("after a reset", 1, 0)

		total.Inc()
		releaseNew()
		wantNext("just before the release", 1, 0)

		time.Sleep(time.Hour)
		if kept := len(log.Samples()); kept != keptSamples {
			t.Errorf("%d samples are kept", kept)
		}
	})
}

func TestRefusalsAreBoundedAndHoldNoSecret(t *testing.T) {
	var log Log
	refuse := func(authority, path string) {
		req := message.NewRequest(t.Context(), "GET", authority, path)
		log.Answered(req, Target{authority, path}, message.LocalReply(req, 403, "", "why"))
	}
	for i := range 2 * keptRefusals {
		refuse("host", fmt.Sprint("/", i, strings.Repeat("x", 10_000)))
		refuse("user:secret@host", fmt.Sprint("/again?key=secret", i))
	}
	refuse("host", "ftp://user:secret@host/")
	refuse("host", "/page#secret")

	recent, total := log.Refusals()
	if len(recent) != keptRefusals || total != 4*keptRefusals+2 {
		t.Fatalf("%d of %d are kept", len(recent), total)
	}
	if repeated := recent[2]; repeated.Path != "/again" || repeated.Count != 2*keptRefusals {
		t.Errorf("the repeated refusal is %+v", repeated)
	}
	if text := fmt.Sprint(recent); strings.Contains(text, "secret") || len(text) > 2*keptRefusals*longestText {
		t.Errorf("too much is kept: %.2000s", text)
	}
}

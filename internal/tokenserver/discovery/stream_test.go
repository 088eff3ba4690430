package discovery

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
)

func TestALateAnswerGetsOneCorrectedTTL(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", time.Minute)
		r.connect(asProcess(t), "a").saw("a=1/1m0s").answer(nil).saw("")
		late, rejecting := r.connect(asProcess(t), "a").saw("a=1/1m0s"), r.connect(asProcess(t), "a").saw("a=1/1m0s")
		time.Sleep(10 * time.Second)
		late.saw("").answer(nil).saw("a=1/50s")
		rejecting.answer(errors.New("no")).saw("")
		time.Sleep(10 * time.Second)
		late.answer(nil).saw("")
	})
}

func TestAWithdrawalDoesNotHideThatAnAnswerIsLate(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", time.Minute)
		r.rotate("b", "1", 0)
		c := r.connect(asProcess(t), "a", "b").saw("a=1/1m0s b=1")
		time.Sleep(10 * time.Second)
		r.grant("a")
		c.saw("b=").answer(nil).saw("a=1/50s")
	})
}

func TestASlowClientGetsTheLatest(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		c := r.connect(asProcess(t), "a").saw("a=1")
		r.rotate("a", "2", 0)
		r.rotate("a", "3", 0)
		c.saw("").answer(nil).saw("a=3")
	})
}

func TestAClientThatNeverAnswersIsNotLeftWithAnExpiredToken(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 2*time.Second)
		c := r.connect(asProcess(t), "a").saw("a=1/2s")
		r.rotate("a", "2", 3*time.Second)
		time.Sleep(2 * time.Second)
		c.saw("a=2/2s")
		time.Sleep(time.Second)
		c.saw("a=")
	})
}

func TestARotationAfterAWithdrawalIsNotSent(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		c := r.connect(asProcess(t), "a").saw("a=1")
		r.rotate("a", "2", 0)
		r.grant("b")
		r.rotate("a", "3", 0)
		c.saw("a=").answer(nil).saw("")
		r.grant("a")
		c.saw("a=3")
	})
}

func TestAStreamEndsWhenItsCallersCredentialDoes(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		c := r.connect(asPod(t, time.Minute), "a").saw("a=1").answer(nil)
		r.grant("a")
		time.Sleep(time.Minute - time.Nanosecond)
		c.saw("")
		time.Sleep(time.Nanosecond)
		c.saw("Unauthenticated")
	})
}

func TestATokenIsReviewedAgain(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		c := r.connect(asPod(t, time.Hour), "a").saw("a=1").answer(nil)
		time.Sleep(reviewInterval + time.Second)
		r.review(func(context.Context) error { return errors.New("the Pod is gone") })
		time.Sleep(reviewInterval - 2*time.Second)
		c.saw("")
		time.Sleep(time.Second)
		c.saw("Unauthenticated")
	})
}

func TestAnOutageOfReviewsHoldsUpNoRotationOrWithdrawal(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		r.rotate("b", "1", 0)
		c := r.connect(asPod(t, time.Hour), "a", "b").saw("a=1 b=1").answer(nil)
		r.review(hang)
		time.Sleep(reviewInterval + time.Second)
		r.rotate("a", "2", 0)
		c.saw("a=2").answer(nil)
		r.grant("a")
		c.saw("b=").answer(nil)
		time.Sleep(2 * reviewInterval)
		r.rotate("a", "3", 0)
		c.saw("a=3")
	})
}

func TestCallersWhoWaitForAReviewCrowdOutNobodyElse(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.maxCallers = 1
		r.grant("a")
		r.rotate("a", "1", 0)
		r.review(hang)
		waiting := r.connect(asPod(t, time.Hour), "a")
		r.connect(asPod(t, time.Hour), "a").saw("ResourceExhausted")
		r.connect(asProcess(t), "a").saw("a=1")
		time.Sleep(time.Minute)
		waiting.saw("ResourceExhausted")
	})
}

func TestAFetchIsJudgedByTheGrantsAtTheEndOfItsReview(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		r.review(func(context.Context) error {
			r.grant("b")
			r.review(func(context.Context) error { return nil })
			return nil
		})
		resp, err := r.fetch(asPod(t, time.Hour), func(req *discoveryv3.DiscoveryRequest) error {
			req.ResourceNames = []string{"a"}
			return nil
		})
		if err != nil || len(resp.GetResources()) > 0 {
			t.Errorf("got %d secrets, and the error %v", len(resp.GetResources()), err)
		}
	})
}

func TestTooManyObjectsWithholdNothingElse(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.grant("a", "configmap://pay/*")
		r.rotate("a", "1", 0)
		watched := func(name string) bool {
			_, ok := r.sinks.Load("configmap://pay/" + name)
			return ok
		}
		greedy, leave := context.WithCancel(asProcess(t))
		defer leave()
		for i := range 5 {
			names := []string{"a"}
			for j := range 900 {
				names = append(names, fmt.Sprintf("configmap://pay/%d-%d", i, j))
			}
			r.connect(greedy, names...).saw("a=1")
		}
		r.connect(asPod(t, time.Hour), "configmap://pay/other-grant").saw("")
		r.connect(asProcess(t), "configmap://pay/same-grant").saw("")
		if !watched("other-grant") || watched("same-grant") {
			t.Error("the limit is not that of one grant")
		}
		leave()
		if time.Sleep(time.Minute); !watched("same-grant") {
			t.Error("the object was not tried again")
		}
	})
}

func TestAFetchThatIsKeptOpenDoesNotOutlastItsCredential(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		for delay, want := range map[time.Duration]int{verdictLife: 1, verdictLife + time.Second: 0} {
			r.review(func(context.Context) error { return nil })
			resp, err := r.fetch(asPod(t, time.Hour), func(req *discoveryv3.DiscoveryRequest) error {
				r.review(func(context.Context) error { return errors.New("the Pod is gone") })
				time.Sleep(delay)
				req.ResourceNames = []string{"a"}
				return nil
			})
			if len(resp.GetResources()) != want || (err == nil) != (want == 1) {
				t.Errorf("after %v: got %d secrets, and the error %v", delay, len(resp.GetResources()), err)
			}
		}
	})
}

func TestARejectionIsLoggedWithoutTheClientsWords(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "hunter2", 0)
		c := r.connect(asProcess(t), "a").saw("a=hunter2")
		r.grant("b")
		c.saw("a=").answer(errors.New("cannot use hunter2"))
		if log := r.log.String(); !strings.Contains(log, "rejected") || strings.Contains(log, "hunter2") {
			t.Errorf("the log is %q", log)
		}
	})
}

func TestAPanicEndsOnlyItsStream(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.rotate("a", "1", 0)
		bystander := r.connect(asProcess(t), "a").saw("a=1").answer(nil)
		reviewed := r.connect(asPod(t, time.Hour), "a").saw("a=1").answer(nil)
		r.review(func(context.Context) error { panic("broken") })
		r.connect(asPod(t, time.Hour), "a").saw("Internal")
		if _, err := r.fetch(asPod(t, time.Hour), nil); !errors.Is(err, errPanicked) {
			t.Errorf("a fetch gave %v", err)
		}
		time.Sleep(reviewInterval + time.Second)
		reviewed.saw("Unauthenticated")
		r.rotate("a", "2", 0)
		bystander.saw("a=2")
		if n := r.panicked.Swap(0); n != 3 {
			t.Errorf("%d panics were counted, want 3", n)
		}
	})
}

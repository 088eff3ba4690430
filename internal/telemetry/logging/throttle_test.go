package logging

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestThrottle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var throttle Throttle
		want := func(when string, allowed bool) {
			t.Helper()
			if got := throttle.Allow(time.Minute); got != allowed {
				t.Errorf("%s: Allow = %v, want %v", when, got, allowed)
			}
		}
		want("at first", true)
		time.Sleep(time.Minute - time.Second)
		want("within the interval", false)
		time.Sleep(time.Second)
		want("after the interval", true)
		want("straight after that", false)
		throttle.Reset()
		want("after Reset", true)
	})
}

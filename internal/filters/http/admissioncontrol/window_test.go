package admissioncontrol

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWindowForgetsOldSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWindow(3 * time.Second)
		w.add(false)
		time.Sleep(2 * time.Second)
		w.add(true)
		for _, want := range []tally{{2, 1}, {1, 1}, {1, 1}, {}} {
			if got := w.sum(); got != want {
				t.Errorf("sum = %v, want %v", got, want)
			}
			time.Sleep(time.Second)
		}
	})
}

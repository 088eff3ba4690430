package listener

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestTheChanceOfClosingRisesOverTheDrainTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &chain{manager: &Manager{options: Options{DrainTime: 100 * time.Second}}, settings: &settings{}}
		closes := func() (n int) {
			for range 10000 {
				if c.shouldDrain() {
					n++
				}
			}
			return n
		}
		if got := closes(); got != 0 {
			t.Errorf("%d closes in service", got)
		}
		c.retire()
		time.Sleep(25 * time.Second)
		if got := closes(); got < 2000 || got > 3000 {
			t.Errorf("%d closes in 10000 after a quarter of the time", got)
		}
		c.manager.options.DrainAtOnce = true
		if got := closes(); got != 10000 {
			t.Errorf("%d closes in 10000 with the immediate strategy", got)
		}
	})
}

func TestAFailedHealthCheckSparesListenersThatDrainOnlyWhenModified(t *testing.T) {
	m := &Manager{}
	usual, modifyOnly := &chain{manager: m, settings: &settings{drainsWhenUnhealthy: true}}, &chain{manager: m, settings: &settings{}}
	for _, failed := range []bool{true, false} {
		if m.SetHealthCheckFailed(failed); usual.shouldDrain() != failed || modifyOnly.shouldDrain() {
			t.Errorf("with failed = %v, draining = %v and %v", failed, usual.shouldDrain(), modifyOnly.shouldDrain())
		}
	}
}

package ratelimit

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestBucketFillsSteadilyUpToItsSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := Rate{Max: 2, PerSecond: 0.5}.NewBucket()
		want := func(left uint64, next time.Duration) {
			t.Helper()
			if gotLeft, gotNext := bucket.Level(); gotLeft != left || gotNext != next {
				t.Errorf("level = %d, %v; want %d, %v", gotLeft, gotNext, left, next)
			}
		}
		if bucket.Take(3) || !bucket.Take(2) || bucket.Take(1) {
			t.Error("a bucket of two gave other than two")
		}
		want(0, 2*time.Second)
		time.Sleep(time.Second)
		want(0, time.Second)
		bucket.Take(-1)
		want(1, 0)
		time.Sleep(time.Hour)
		want(2, 0)
	})
}

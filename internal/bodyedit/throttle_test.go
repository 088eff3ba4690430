package bodyedit

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/message"
)

func TestThrottleKeepsToItsPaceAndEndsWithTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		data := bytes.Repeat([]byte("0123456789abcdef"), 640)
		slow := func(ctx context.Context) ([]byte, error) {
			return message.ReadAll(Throttle(ctx, message.BytesBody(data), NewPace(2, time.Second/2)), 1<<20)
		}
		start := time.Now()
		// The first of ten steps is free.
		if got, err := slow(t.Context()); err != nil || !bytes.Equal(got, data) || time.Since(start) != 4500*time.Millisecond {
			t.Errorf("got %d bytes and %v after %v", len(got), err, time.Since(start))
		}
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, message.RouteTimeout)
		defer cancel()
		if _, err := slow(ctx); !errors.Is(err, message.RouteTimeout) {
			t.Errorf("a cancelled body ended with %v", err)
		}
	})
}

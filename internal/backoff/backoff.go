// Package backoff spaces out retries.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Policy is exponential back-off with full jitter, as in Envoy.
type Policy struct{ Base, Max time.Duration }

// Delay returns the wait before retry n, counted from 1: uniform below Base × 2ⁿ⁻¹, or below Max.
func (p Policy) Delay(n int) time.Duration {
	bound := p.Base
	for ; n > 1 && bound < p.Max; n-- {
		bound *= 2
	}
	return rand.N(max(min(bound, p.Max), 1))
}

// Sleep waits for d. It returns ctx's cause if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

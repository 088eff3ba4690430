package oidc

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/warmup"
)

// firstFetchBound is how long readiness waits for the keys.
const firstFetchBound = 15 * time.Second

// Keep fetches the keys from the start of s until its release, so that no caller waits for
// them and an outage finds them in hand. s is not warm before they have come, within a bound.
func (r *RemoteKeys) Keep(s compile.Scope, ca Roots) {
	gate := warmup.NewCredentialGate(fmt.Sprintf("the keys of %q", cmp.Or(r.origin.Issuer, r.origin.URL)))
	if state := r.state.Load(); state.keys != nil {
		gate.Open()
	} else if state.err != nil {
		// A reload does not wait again for an issuer that is known to be down.
		gate.GiveUp()
	}
	s.Await(gate)
	ctx, cancel := context.WithCancel(context.Background())
	var keeping sync.WaitGroup
	s.OnStart(func() error {
		keeping.Go(func() { r.keep(ctx, ca, gate) })
		return nil
	})
	s.OnRelease(func() {
		cancel()
		keeping.Wait()
	})
}

func (r *RemoteKeys) keep(ctx context.Context, ca Roots, gate *warmup.Gate) {
	defer time.AfterFunc(firstFetchBound, gate.GiveUp).Stop()
	retries := backoff.Policy{Base: 2 * renewal.ShortestInterval, Max: keysFreshFor / 10}
	for failures := 0; ; {
		select {
		case r.turn <- struct{}{}:
		case <-ctx.Done():
			return
		}
		state := r.state.Load()
		if time.Since(state.fetched) >= keysFreshFor {
			state = r.refresh(ctx, *state, ca)
		}
		<-r.turn
		wait := time.Until(state.fetched.Add(keysFreshFor))
		if wait > 0 {
			failures = 0
			gate.Open()
		} else if state.err != nil {
			failures++
			gate.SetObstacle(state.err.Error())
		}
		if backoff.Sleep(ctx, max(wait, 0)+retries.Delay(failures+1)) != nil {
			return
		}
	}
}

package oidc

import (
	"crypto/x509"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/jwks"
)

func TestKeysAreRenewedInTheBackgroundAndOutlastAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewRemoteKeys(Origin{Issuer: "https://idp.test"}, slog.New(slog.DiscardHandler))
		r.state.Store(&keyState{keys: new(jwks.Set), fetched: time.Now()})
		// Each fetch asks for the CAs first, and so ends before it dials.
		var tries atomic.Int64
		down := func() (*x509.CertPool, error) { tries.Add(1); return nil, errors.New("down") }
		resource := compile.NewResource(compile.Env{}, "")
		defer resource.Release()
		r.Keep(resource.Scope(), down)
		if err := resource.Start(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(keysFreshFor - time.Second)
		if tries.Load() != 0 || !resource.Gates()[0].IsOpen() {
			t.Fatal("fresh keys were fetched again, or are awaited")
		}
		time.Sleep(time.Hour)
		synctest.Wait()
		before := tries.Load()
		if _, err := r.Get(t.Context(), "", down); err != nil || before < 100 || tries.Load() != before {
			t.Errorf("after %d tries in the background, a caller made %d and got %v", before, tries.Load()-before, err)
		}
	})
}

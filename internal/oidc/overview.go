package oidc

import (
	"cmp"

	"github.com/sendling/sendling/internal/jwks"
)

// Overview describes the keys as they are, and fetches nothing.
func (r *RemoteKeys) Overview() jwks.Overview {
	state := r.state.Load()
	o := jwks.Overview{Source: cmp.Or(r.origin.URL, r.origin.Issuer), Err: state.err}
	if state.keys != nil {
		o.Fetched, o.Stale = state.fetched, state.fetched.Add(keysUsableFor)
	}
	if state.serves("") {
		o.KeyIDs = state.keys.IDs()
	}
	return o
}

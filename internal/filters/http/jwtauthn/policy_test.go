package jwtauthn

import (
	"testing"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
)

func TestAPolicyIsKnownByItsTokensAndNotByItsName(t *testing.T) {
	provider := func(name, fields string) string { return providerNamed(name, `local_jwks{inline_string:""} `+fields) }
	policy := func(name, providers string) string {
		return policiesOf(compiletest.Parse(t, &jwtv3.JwtAuthentication{}, providers).GetProviders())[name]
	}
	const ours = `issuer:"idp" audiences:["a","b"] `
	before := policy("origins-0", provider("origins-0", ours))
	for what, tt := range map[string]struct {
		providers string
		same      bool
	}{
		"another issuer before it": {provider("origins-0", `issuer:"first" audiences:["a","b"]`) + provider("origins-1", ours), true},
		"other outputs":            {provider("origins-1", `issuer:"idp" audiences:["b","a"] forward:true`), true},
		"other audiences":          {provider("origins-1", `issuer:"idp" audiences:["a"]`), false},
		"another header":           {provider("origins-1", ours+`from_headers{name:"x-token"}`), false},
		"a parameter":              {provider("origins-1", ours+`from_params:"token"`), false},
		"a cookie":                 {provider("origins-1", ours+`from_cookies:"token"`), false},
		"a second that is alike":   {provider("origins-1", ours) + provider("origins-2", ours), false},
	} {
		if same := policy("origins-1", tt.providers) == before; same != tt.same {
			t.Errorf("with %s, it is the same policy: %t", what, same)
		}
	}
	pair, renumbered := provider("origins-0", ours)+provider("origins-1", ours), provider("origins-9", ours)+provider("origins-10", ours)
	if policy("origins-1", pair) != policy("origins-10", renumbered) || policy("origins-0", pair) == policy("origins-1", pair) {
		t.Error("two that are alike are not told apart by their order")
	}
}

package oidc

import (
	"slices"

	"github.com/sendling/sendling/internal/compile"
)

// CheckAudiences refuses the list at s unless it limits whom a token may be for. The fix suggests example.
func CheckAudiences(s compile.Scope, audiences []string, example string) {
	if len(audiences) == 0 || slices.Contains(audiences, "") {
		s.Fail("an audience is required, or a token meant for any other service would be accepted",
			"list those that callers ask for, as in ["+example+"]")
	}
}

// Check refuses the field issuer or jwks_url below s if keys cannot safely be fetched from there.
// keysField names the field that gives keys without a fetch.
func (o Origin) Check(s compile.Scope, keysField string) {
	switch {
	case o.Issuer == "":
		s.Field("issuer").Fail("no issuer is given", "give the tokens' iss claim")
	case o.URL != "":
		if err := checkKeyURL(o.URL); err != nil {
			s.Field("jwks_url").Fail(err.Error(), "give the https:// URL of the key set")
		}
	default:
		if err := checkKeyURL(o.Issuer); err != nil {
			s.Field("issuer").Fail("keys cannot be discovered here: "+err.Error(), "give jwks_url or "+keysField+" as well")
		}
	}
}

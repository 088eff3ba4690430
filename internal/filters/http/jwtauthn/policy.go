package jwtauthn

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
)

// policiesOf gives each provider with local keys a text that stands for the tokens that it
// is for, by which its next version is known whatever that is named. Providers that are
// alike are told apart by their order, for as long as there are as many of them.
func policiesOf(providers map[string]*jwtv3.JwtProvider) map[string]string {
	alike := make(map[[2]string][]string)
	// Shorter names first, so that origins-9 comes before origins-10.
	byNumber := func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }
	for _, name := range slices.SortedFunc(maps.Keys(providers), byNumber) {
		p := providers[name]
		if p.GetLocalJwks() == nil {
			continue
		}
		var headers []string
		for _, header := range p.GetFromHeaders() {
			headers = append(headers, header.GetName(), header.GetValuePrefix())
		}
		tokens := fmt.Sprintf("%q %q %q %q", slices.Sorted(slices.Values(p.GetAudiences())), headers, p.GetFromParams(), p.GetFromCookies())
		key := [2]string{p.GetIssuer(), tokens}
		alike[key] = append(alike[key], name)
	}
	policies := make(map[string]string)
	for key, names := range alike {
		for i, name := range names {
			policies[name] = fmt.Sprintf("%s %d/%d", key[1], i, len(names))
		}
	}
	return policies
}

package shortfile

import (
	"slices"
	"strings"

	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/pathrule"
)

// compileRules returns a policy for each rule, under the rule's own text, or nil if there are none.
func compileRules(s compile.Scope, rules []string) *rbacv3.RBAC {
	if len(rules) == 0 {
		return nil
	}
	policies := make(map[string]*rbacv3.Policy, len(rules))
	for i, rule := range rules {
		if permission := compileRule(s.Index(i), strings.Fields(rule)); permission != nil {
			policies[strings.Join(strings.Fields(rule), " ")] = &rbacv3.Policy{
				Permissions: []*rbacv3.Permission{permission},
				Principals:  []*rbacv3.Principal{{Identifier: &rbacv3.Principal_Any{Any: true}}},
			}
		}
	}
	return &rbacv3.RBAC{Action: rbacv3.RBAC_ALLOW, Policies: policies}
}

func compileRule(s compile.Scope, words []string) *rbacv3.Permission {
	if len(words) == 1 {
		words = []string{wildcard, words[0]}
	}
	if len(words) != 2 || !strings.HasPrefix(words[1], "/") {
		s.Fail("this is not a rule", `write a method and a path, as in "GET /repos/**" or "GET|HEAD /**", or a path alone for every method`)
		return nil
	}
	if _, err := pathrule.Compile(words[1]); err != nil {
		fail(s, err)
		return nil
	}
	if strings.Contains(words[1], "/{") || strings.Contains(words[1], "/:") {
		s.Warn("{name} and :name match only themselves; write * for any one segment")
	}
	path := &rbacv3.Permission{Rule: &rbacv3.Permission_Matcher{Matcher: extension("sendling.path", &egressv1.Path{Pattern: words[1]})}}
	if words[0] == wildcard {
		return path
	}
	methods := strings.Split(words[0], "|")
	if slices.ContainsFunc(methods, func(m string) bool { return m == "" || strings.Trim(m, "ABCDEFGHIJKLMNOPQRSTUVWXYZ-") != "" }) {
		s.Fail("this is not a method", "write it in capitals, with | between several, as in GET|HEAD")
		return nil
	}
	if slices.Contains(methods, "CONNECT") {
		s.Fail("rules judge the requests within a tunnel, not the tunnel", "remove this; an entry without allow lets every request through")
	}
	matcher := exactly(words[0])
	if len(methods) > 1 {
		matcher = matching(words[0])
	}
	method := &rbacv3.Permission{Rule: &rbacv3.Permission_Header{Header: &routev3.HeaderMatcher{
		Name: ":method", HeaderMatchSpecifier: &routev3.HeaderMatcher_StringMatch{StringMatch: matcher},
	}}}
	return &rbacv3.Permission{Rule: &rbacv3.Permission_AndRules{AndRules: &rbacv3.Permission_Set{Rules: []*rbacv3.Permission{method, path}}}}
}

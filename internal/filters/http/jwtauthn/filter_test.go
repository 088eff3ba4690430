package jwtauthn

import (
	"slices"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

func TestLocations(t *testing.T) {
	s := newSigner("k")
	tokens := strings.NewReplacer("GOOD", s.sign(`{}`), "BAD", newSigner("k").sign(`{}`))
	tests := []struct {
		name, provider, path string
		headers              []string
		want, wantPath       string
		wantHeaders          []string
	}{
		{name: "bearer", path: "/", headers: []string{bearer("GOOD"), "a: b"}, wantPath: "/", wantHeaders: []string{"a: b"}},
		{name: "forwarded", provider: "forward:true", path: "/?access_token=GOOD", headers: []string{bearer("GOOD")},
			wantPath: "/?access_token=GOOD", wantHeaders: []string{bearer("GOOD")}},
		{name: "parameter", path: "/p?z=%2f+&access%5Ftoken=GOOD&a", wantPath: "/p?z=%2f+&a"},
		{name: "only parameter", path: "/p?access_token=GOOD", wantPath: "/p"},
		{name: "prefix is case-sensitive", path: "/", headers: []string{"authorization: bearer GOOD"}, want: missing},
		{name: "prefix anywhere", provider: `from_headers{name:"X-Jwt" value_prefix:"jwt"}`, path: "/",
			headers: []string{"x-jwt: v=1, jwt= GOOD"}, wantPath: "/"},
		{name: "own locations replace the defaults", provider: `from_params:"t"`, path: "/?access_token=GOOD",
			headers: []string{bearer("GOOD")}, want: missing},
		{name: "cookie stays", provider: `from_cookies:"id"`, path: "/", headers: []string{"cookie: xid=BAD", `cookie: a=b; id="GOOD"`},
			wantPath: "/", wantHeaders: []string{"cookie: xid=BAD", `cookie: a=b; id="GOOD"`}},
		{name: "bad first header", path: "/", headers: []string{bearer("BAD"), bearer("GOOD")}, want: badSignature},
		{name: "bad beside good", path: "/?access_token=BAD", headers: []string{bearer("GOOD")}, want: badSignature},
		{name: "bad repeated parameter", path: "/?access_token=GOOD&access_token=BAD", want: badSignature},
		{name: "too many", path: "/", headers: slices.Repeat([]string{bearer("GOOD")}, maxTokens+1), want: "Found multiple Jwt tokens"},
	}
	fill := func(lines []string) (filled []string) {
		for _, line := range lines {
			filled = append(filled, tokens.Replace(line))
		}
		return filled
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			req := start(t, oneProvider(tt.provider+localKeys(s))).want(tt.want, get(tokens.Replace(tt.path), fill(tt.headers)...))
			if tt.want != passes {
				return
			}
			wantHeaders(t, req, fill(tt.wantHeaders)...)
			if want := tokens.Replace(tt.wantPath); req.Path != want {
				t.Errorf("path = %q, want %q", req.Path, want)
			}
		})
	}
}

func TestRequirements(t *testing.T) {
	a, b := newSigner("a"), newSigner("b")
	providers := providerNamed("a", `issuer:"a" audiences:"api"`+localKeys(a)) + providerNamed("b", `issuer:"b"`+localKeys(b)) +
		providerNamed("c", `issuer:"c" from_headers{name:"x-c"}`+localKeys(b))
	goodA, goodB, goodC := bearer(a.sign(`{"iss":"a","aud":"api"}`)), bearer(b.sign(`{"iss":"b"}`)), "x-c: "+b.sign(`{"iss":"c"}`)
	expiredA, foreign := bearer(a.sign(`{"iss":"a","exp":1}`)), bearer(a.sign(`{"iss":"z"}`))
	group := func(kind string, members ...string) string {
		return kind + "{requirements{" + strings.Join(members, "} requirements{") + "}}"
	}
	const needA, needB, needC = `provider_name:"a"`, `provider_name:"b"`, `provider_name:"c"`
	const optional, lenient = "allow_missing{}", "allow_missing_or_failed{}"
	for _, tt := range []struct {
		requirement string
		headers     []string
		want        string
	}{
		{"", []string{expiredA}, passes},
		{needA, []string{goodB}, unknownIssuer},
		{`provider_and_audiences{provider_name:"a" audiences:"admin"}`, []string{goodA}, wrongAudience},
		{`provider_and_audiences{provider_name:"a" audiences:"admin"}`, []string{bearer(a.sign(`{"iss":"a","aud":"admin"}`))}, passes},
		{`provider_and_audiences{provider_name:"a"}`, []string{bearer(a.sign(`{"iss":"a"}`))}, wrongAudience},
		{group("requires_any", needA, needB), []string{goodA}, passes},
		{group("requires_any", needA, needB), []string{goodB}, passes},
		{group("requires_any", needA, needB, needC), []string{expiredA}, expired},
		{group("requires_any", needA, needC), []string{foreign}, unknownIssuer},
		{group("requires_any", needA, needB), nil, missing},
		{group("requires_any", optional, needA), nil, passes},
		{group("requires_any", optional, needA), []string{expiredA}, expired},
		{group("requires_any", optional, needA), []string{foreign}, unknownIssuer},
		{group("requires_any", lenient, needA, optional), []string{expiredA}, passes},
		{group("requires_any", optional, optional), []string{expiredA}, expired},
		{group("requires_all", needA, needC), []string{goodA, goodC}, passes},
		{group("requires_all", needA, needC), []string{goodA}, missing},
		{group("requires_all", needA, needC), []string{expiredA, goodC}, expired},
		{group("requires_all", group("requires_any", needA, needB), needC), []string{goodB, goodC}, passes},
		{optional, nil, passes},
		{optional, []string{goodB}, passes},
		{optional, []string{expiredA}, expired},
		{optional, []string{foreign}, unknownIssuer},
		{optional, []string{bearer(a.sign(`{"iss":"b"}`))}, noMatchingKey},
		{optional, []string{bearer(b.sign(`{"iss":"c"}`))}, unknownIssuer},
		{lenient, []string{bearer("junk")}, passes},
	} {
		t.Run(tt.requirement, func(t *testing.T) {
			start(t, providers+requires(tt.requirement)).want(tt.want, get("/", tt.headers...))
		})
	}
}

func TestRulesAndRoutes(t *testing.T) {
	g := start(t, providerNamed("p", localKeys(newSigner("k")))+`
		bypass_cors_preflight:true stat_prefix:"edge"
		requirement_map{key:"user" value{provider_name:"p"}} requirement_map{key:"open" value{}}
		rules{match{path:"/api/health"}}
		rules{match{prefix:"/api"} requirement_name:"user"}`)
	g.want(passes, get("/api/health"))
	g.want(passes, get("/unmatched"))
	g.want(missing, get("/api/x"))
	g.want(passes, onRoute(t, `disabled:true`, get("/api/x")))
	g.want(passes, onRoute(t, `requirement_name:"open"`, get("/api/x")))
	g.want(missing, onRoute(t, `requirement_name:"user"`, get("/api/health")))

	want := answer{status: 403, body: "Failed JWT authentication: Wrong requirement_name: x. It should be one of [open,user]"}
	if got := g.send(onRoute(t, `requirement_name:"x"`, get("/"))); got != want {
		t.Errorf("answer = %v, want %v", got, want)
	}
	options := func(headers ...string) *message.Request {
		req := get("/api/x", headers...)
		req.Method = "OPTIONS"
		return req
	}
	g.want(passes, options("origin: o", "access-control-request-method: PUT"))
	g.want(missing, options("origin: o"))
	g.wantCount("edge.allowed", 5)
	g.wantCount("edge.denied", 4)
	g.wantCount("edge.cors_preflight_bypassed", 1)
	start(t, oneProvider(localKeys(newSigner("k")))).want(missing, options("origin: o", "access-control-request-method: PUT"))
}

func TestRefusals(t *testing.T) {
	s := newSigner("k")
	config := oneProvider(`audiences:"api" from_params:"jwt"` + localKeys(s))
	const realm, invalid = `Bearer realm="https://api.test`, `, error="invalid_token"`
	for _, tt := range []struct {
		extra, path string
		want        answer
		details     string
	}{
		{"", "/a?b=c", answer{401, missing, realm + `/a?b=c"`}, "Jwt_is_missing"},
		{"", `/"\` + "\xff", answer{401, missing, realm + `/\"\\%FF"`}, "Jwt_is_missing"},
		{"", strings.Repeat("/x", 200), answer{401, missing, realm + strings.Repeat("/x", 128) + `"`}, "Jwt_is_missing"},
		{"", "/?access_token=t&a=b&jwt=" + s.sign(`{"exp":1}`), answer{401, expired, realm + `/?a=b"` + invalid}, "Jwt_is_expired"},
		{"", "/?jwt=" + s.sign(`{}`), answer{403, wrongAudience, realm + `/"` + invalid}, "Audiences_in_Jwt_are_not_allowed"},
		{"strip_failure_response:true", "/", answer{status: 401}, "Jwt_is_missing"},
	} {
		req := get(tt.path)
		if got := start(t, config+tt.extra).send(req); got != tt.want || req.Info.Details != "jwt_authn_access_denied{"+tt.details+"}" {
			t.Errorf("%s: answer = %v with %s, want %v with %s", tt.path, got, req.Info.Details, tt.want, tt.details)
		}
	}
}

func TestBadConfiguration(t *testing.T) {
	keys := localKeys(newSigner("k"))
	for config, want := range map[string]string{
		providerNamed("p", keys) + requires(`provider_name:"q"`):                   `rules[0].requires.provider_name: provider "q" is not defined`,
		`rules{match{prefix:"/"} requirement_name:"x"}`:                            `rules[0].requirement_name: requirement "x"`,
		oneProvider(localKeys()):                                                   `providers["p"].local_jwks: the key set has no usable key`,
		oneProvider(remoteKeys):                                                    `remote_jwks.http_uri.cluster`,
		oneProvider(keys + `forward_payload_header:"Content-Length"`):              `forward_payload_header: header "content-length"`,
		oneProvider(keys + `claim_to_headers{header_name:":path" claim_name:"a"}`): `not a valid header name`,
		oneProvider(keys + `claim_to_headers{header_name:"x"}`):                    `exactly one of claim_name and claim_path`,
		`providers{key:"p" value{}} rules{requires{provider_and_audiences{}}}`:     `provider "" is not defined`,
	} {
		compiletest.WantProblem(t, compileGateway(t, config, nil).resource, want)
	}
}

func TestTablesNameRealFields(t *testing.T) {
	if _, err := support.NewChecker(Extension().Tables); err != nil {
		t.Error(err)
	}
}

func TestAConnectTakesARuleForEveryPath(t *testing.T) {
	const missing, needed = "Jwt is missing", ` requires{provider_name:"p"}} `
	s := newSigner("k")
	for rules, want := range map[string]string{
		`rules{match{prefix:"/"}` + needed:                                                  missing,
		`rules{match{prefix:""}` + needed:                                                   missing,
		`rules{match{safe_regex{regex:"/.*"}}` + needed:                                     missing,
		`rules{match{path:"/"}} rules{match{prefix:"/a"}} rules{match{prefix:"/"}` + needed: missing,
		`rules{match{prefix:"/"}` + needed + `rules{match{connect_matcher{}}}`:              passes,
		`rules{match{prefix:"/" headers{name:"x" present_match:true}}` + needed:             passes,
		`rules{match{prefix:"/api"}` + needed:                                               passes,
	} {
		t.Run(rules, func(t *testing.T) {
			g := start(t, providerNamed("p", localKeys(s))+rules)
			without, with := get(""), get("", bearer(s.sign(`{}`)))
			without.Method, with.Method = "CONNECT", "CONNECT"
			g.want(want, without)
			if g.want(passes, with); with.Path != "" {
				t.Errorf("path = %q", with.Path)
			}
		})
	}
}

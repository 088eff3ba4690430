package jwtauthn

import (
	"encoding/base64"
	"encoding/json"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

const subToUser = ` claim_to_headers{header_name:"X-User" claim_name:"sub"} `

func TestClaimToHeader(t *testing.T) {
	s := newSigner("k")
	for _, tt := range []struct{ claim, payload, want string }{
		{`claim_name:"a"`, `{"a":"zoë x"}`, "zoë x"},
		{`claim_name:"a"`, `{"a":1700000000000}`, "1700000000000"},
		{`claim_name:"a"`, `{"a":-1.5}`, "-1.500000"},
		{`claim_name:"a"`, `{"a":false}`, "false"},
		{`claim_name:"a"`, `{"a":["<x>", {"n":1}]}`, base64.StdEncoding.EncodeToString([]byte(`["<x>",{"n":1}]`))},
		{`claim_name:"a.b"`, `{"a":{"b":"nested"},"a.b":"flat"}`, "nested"},
		{`claim_path{key:"a.b"} claim_path{key:"c"}`, `{"a.b":{"c":"dotted"}}`, "dotted"},
		{`claim_name:"a.b"`, `{"a":"no object"}`, ""},
		{`claim_name:"a"`, `{"a":null}`, ""},
		{`claim_name:"a"`, `{"a":"x\r\nx-admin: 1"}`, ""},
		{`claim_name:"a"`, `{"a":"admin "}`, ""},
	} {
		t.Run(tt.payload, func(t *testing.T) {
			g := start(t, oneProvider(`claim_to_headers{header_name:"x" `+tt.claim+`}`+localKeys(s)))
			req := g.want(passes, get("/", bearer(s.sign(tt.payload)), "x: forged"))
			if tt.want == "" {
				wantHeaders(t, req)
			} else {
				wantHeaders(t, req, "x: "+tt.want)
			}
		})
	}
}

func TestPayloadHeader(t *testing.T) {
	s := newSigner("k")
	for pad, want := range map[string]string{"": "x: eyJhIjoxfQ", "pad_forward_payload_header:true": "x: eyJhIjoxfQ=="} {
		g := start(t, oneProvider(`forward_payload_header:"x" `+pad+localKeys(s)))
		wantHeaders(t, g.want(passes, get("/", bearer(s.sign(`{"a":1}`)), "x: forged")), want)
	}
}

func metadataOf(req *message.Request) string {
	return string(must(json.Marshal(req.Info.Metadata[metadataNamespace].AsMap())))
}

func TestMetadata(t *testing.T) {
	s := newSigner("k")
	g := start(t, providerNamed("p", `payload_in_metadata:"payload" header_in_metadata:"header" failed_status_in_metadata:"why"
		normalize_payload_in_metadata{space_delimited_claims:["scope","n","absent"]}`+localKeys(s))+requires("allow_missing_or_failed{}"))
	for header, want := range map[string]string{
		bearer(s.sign(`{"scope":"a  b","n":1}`)): `{"header":{"alg":"HS256","kid":"k"},"payload":{"n":1,"scope":["a","b"]}}`,
		bearer(s.sign(`{"exp":1}`)):              `{"why":{"code":3,"message":"Jwt is expired"}}`,
		bearer(newSigner("k").sign(`{}`)):        `{"why":{"code":26,"message":"Jwt verification fails"}}`,
		"no: token":                              `{"why":{"code":1,"message":"Jwt is missing"}}`,
	} {
		if got := metadataOf(g.want(passes, get("/", header))); got != want {
			t.Errorf("metadata = %s, want %s", got, want)
		}
	}
}

func TestClientCopiesNeverPass(t *testing.T) {
	s := newSigner("k")
	config := providerNamed("p", subToUser+localKeys(s)) +
		providerNamed("unused", `issuer:"other" forward_payload_header:"x-payload"`+localKeys(s)) +
		`rules{match{prefix:"/optional"} requires{allow_missing{}}}`
	g := start(t, config)
	forged := func(path string, more ...string) *message.Request {
		return get(path, append(more, "x-user: admin", "x-payload: e30", "x-user: root")...)
	}
	wantHeaders(t, g.want(passes, forged("/optional")))
	wantHeaders(t, g.want(passes, forged("/optional", bearer(s.sign(`{"sub":"ann"}`)))), "x-user: ann")
	wantHeaders(t, g.want(passes, forged("/unprotected")))
	wantHeaders(t, g.want(passes, onRoute(t, "disabled:true", forged("/optional"))))

	second := message.NamedFilter{Name: "second", Filter: start(t, config).filter, Disabled: true}
	chain := message.Chain([]message.NamedFilter{{Name: "jwt", Filter: g.filter}, second, {Filter: terminal{}}})
	skipped := forged("/optional")
	skipped.Info.Route = &fakeRoute{off: true}
	must(chain.RoundTrip(skipped)).Close()
	wantHeaders(t, skipped)

	verified := forged("/optional", bearer(s.sign(`{"sub":"ann"}`)))
	must(chain.RoundTrip(verified)).Close()
	wantHeaders(t, verified, "x-user: ann") // a second filter leaves the first one's claims alone
}

type terminal struct{}

func (terminal) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	return upstream(req)
}

func TestClearRouteCache(t *testing.T) {
	s := newSigner("k")
	for _, tt := range []struct{ provider, payload, sent, wantRoute string }{
		{"clear_route_cache:true", `{"sub":"ann"}`, "a: b", "ann"},
		{"", `{"sub":"ann"}`, "a: b", "first"},
		{"clear_route_cache:true", `{}`, "a: b", "first"},
		{`clear_route_cache:true payload_in_metadata:"p"`, `{}`, "a: b", ""},
		{"clear_route_cache:true", `{}`, "x-user: first", ""},
	} {
		req := get("/", bearer(s.sign(tt.payload)), tt.sent)
		req.Info.Routes, req.Info.Route = routeByUser{}, &fakeRoute{name: "first"}
		start(t, oneProvider(tt.provider+subToUser+localKeys(s))).want(passes, req)
		if got := req.Info.Route.Name(); got != tt.wantRoute {
			t.Errorf("%+v: route = %q", tt, got)
		}
	}
}

type onlyRoute struct{ *fakeRoute }

func (o onlyRoute) Match(*message.Request) message.Route { return o.fakeRoute }

func TestNewRouteHasItsRequirementChecked(t *testing.T) {
	s, other := newSigner("k"), newSigner("k")
	g := start(t, providerNamed("p", "clear_route_cache:true"+subToUser+localKeys(s))+
		providerNamed("q", `from_headers{name:"x-q"} claim_to_headers{header_name:"x-user" claim_name:"sub"}`+localKeys(other))+`
		requirement_map{key:"p" value{provider_name:"p"}} requirement_map{key:"also p" value{provider_name:"p"}}
		requirement_map{key:"q" value{provider_name:"q"}}`+requires(`provider_name:"q"`))
	named := func(name string) *fakeRoute {
		return &fakeRoute{config: &routeConfig{decides: true, requirementName: name}}
	}
	second := []string{"x-q: " + other.sign(`{"sub":"bob"}`)}
	for name, tt := range map[string]struct {
		route   *fakeRoute
		headers []string
		want    string
	}{
		"met by the removed token": {named("also p"), nil, passes},
		"unmet":                    {named("q"), nil, missing},
		"met by another token":     {named("q"), second, passes},
		"left to the rules":        {new(fakeRoute), nil, missing},
		"filter turned off":        {&fakeRoute{off: true}, nil, passes},
		"unknown":                  {named("x"), nil, "Failed JWT authentication: Wrong requirement_name: x. It should be one of [also p,p,q]"},
	} {
		req := get("/?access_token="+s.sign(`{"sub":"ann"}`), tt.headers...)
		req.Info.Routes, req.Info.Route = onlyRoute{tt.route}, named("p")
		if got := g.send(req); got.body != tt.want {
			t.Errorf("%s: answer = %q, want %q", name, got.body, tt.want)
		}
		if user := req.Header.Get("x-user"); req.Path != "/" || user != "ann" {
			t.Errorf("%s: path = %q and x-user = %q, want the outputs of the first check alone", name, req.Path, user)
		}
	}
}

func TestExtractOnly(t *testing.T) {
	s := newSigner("k")
	g := start(t, providerNamed("p", `jwt_cache_config{} payload_in_metadata:"payload"`+subToUser+localKeys(s))+
		`rules{match{prefix:"/strict"} requires{provider_name:"p"}}`+requires("extract_only_without_validation{}"))
	const unverified = "x-jwt-signature-verified: false"
	wantHeaders(t, g.want(passes, get("/", "x-jwt-signature-verified: true")))
	wantHeaders(t, g.want(passes, get("/", bearer(s.sign(`{"sub":"ann"}`)))), "x-user: ann")
	wantHeaders(t, g.want(passes, get("/", bearer("junk"))), bearer("junk"), unverified)

	forged := bearer(newSigner("k").sign(`{"sub":"admin"}`))
	req := g.want(passes, get("/", forged))
	wantHeaders(t, req, forged, unverified, "x-user: admin")
	if got := metadataOf(req); got != "{}" {
		t.Errorf("metadata = %s, want none from an unverified token", got)
	}
	g.want(badSignature, get("/strict", forged))
}

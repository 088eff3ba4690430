package credentialinjector

import (
	"encoding/base64"
	"strings"
	"testing"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

const key = `secret{name:"api-key"} `

func own(fields string) string {
	return " credential{typed_config{[type.googleapis.com/sendling.injector.v1.Credential]{" + fields + "}}}"
}

func TestBadForms(t *testing.T) {
	const id = `access_key_id{name:"api-key"} `
	for fields, want := range map[string]string{
		`basic{user:"me"}`:                                  "secret: the credential names no secret",
		key + `basic{user:"a:b"}`:                           "basic.user: a Basic user cannot hold a colon",
		key + `basic{user:"a" user_secret{name:"api-key"}}`: "both set",
		key + `query{}`:                                     "query.name: the query parameter has no name",
		key + `placeholder{header:"a"}`:                     "placeholder.text: the placeholder has no text",
		key + `placeholder{text:"a"}`:                       "has no place",
		key + `placeholder{text:"a" header:"host"}`:         "frames or addresses",
		key + `aws{region:"r" service:"s"}`:                 "aws.access_key_id: a signature needs",
		key + `aws{` + id + `service:"s"}`:                  "aws.region: a signature needs a region",
		key + `aws{` + id + `region:"r" service:"a/b"}`:     "cannot be a signature's service",
	} {
		compiletest.WantProblem(t, newFixture(t, own(fields), "key", nil).resource, want)
	}
}

func TestAListenerCannotSign(t *testing.T) {
	f := newFixture(t, generic(""), "key", nil)
	compileDownstream(f.ctx, compiletest.Parse(t, &injectorv3.CredentialInjector{}, own(key+`aws{access_key_id{name:"api-key"} region:"r" service:"s"}`)))
	compiletest.WantProblem(t, f.resource, "would break the signature")
}

// through returns the status of req, and its path as it would be sent.
func (f *fixture) through(t *testing.T, req *message.Request, before func()) (status int, sent string) {
	resp, err := f.filter.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		before()
		sent = req.SentPath()
		return message.NewResponse(200), nil
	}))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Close()
	return resp.Status, sent
}

func TestQueries(t *testing.T) {
	for _, tt := range []struct{ config, path, want string }{
		{own(key + `query{name:"k"}`), "/?%6b=theirs", "/?%6b=theirs"},
		{own(key + `query{name:"k"}`), "/?a#b", "/?a&k=a%20secret#b"},
		{own(key + `query{name:"k"}`), "*", "*"},
		{own(key + `placeholder{text:"P" query:"k"}`), "/?k=PPP&k=PP", "/?k=a%20secreta%20secreta%20secret&k=a%20secretP"},
	} {
		req := &message.Request{Method: "GET", Path: tt.path, Info: new(message.Info)}
		if _, sent := newFixture(t, tt.config, "a secret", nil).through(t, req, func() {}); sent != tt.want || req.Path != tt.path {
			t.Errorf("%s was sent as %s and left as %s, want it sent as %s", tt.path, sent, req.Path, tt.want)
		}
	}
}

type otherRoute struct{ message.Route }

func (r otherRoute) Match(*message.Request) message.Route { return r }

func TestAQuerySecretDoesNotFollowToAnotherRoute(t *testing.T) {
	req := &message.Request{Method: "GET", Path: "/", Info: &message.Info{Routes: otherRoute{}}}
	if _, sent := newFixture(t, own(key+`query{name:"k"}`), "a secret", nil).through(t, req, req.Reroute); sent != "/" {
		t.Errorf("sent %s", sent)
	}
}

func TestOpaqueTunnelsNeedAllowEcho(t *testing.T) {
	for fields, want := range map[string]int{key: 403, key + "allow_echo:true": 200} {
		for _, req := range []*message.Request{{Method: "CONNECT"}, {Method: "GET", Upgrade: "SPDY/3.1"}} {
			req.Info = new(message.Info)
			if status, _ := newFixture(t, own(fields), "a secret", nil).through(t, req, func() {}); status != want {
				t.Errorf("%s with %s: status %d, want %d", req.Method, fields, status, want)
			}
		}
	}
}

func TestAShortSecretGetsOneWarning(t *testing.T) {
	for secret, want := range map[string]int{"1234567": 1, "12345678": 0} {
		f := newFixture(t, own(key), secret, nil)
		f.send(t)
		f.send(t)
		if log := f.log.String(); strings.Count(log, "too short") != want || strings.Count(log, "secret=api-key") != want {
			t.Errorf("log for %d bytes = %s", len(secret), log)
		}
	}
}

func TestOnePlaceholderCannotHaveAnothersSecretEncodedAnew(t *testing.T) {
	first := newFixture(t, own(key+`placeholder{text:"P-1" header:"authorization"}`), "firstSecret0", nil)
	second := newFixture(t, own(key+`placeholder{text:"P-2" header:"authorization"}`), "secondSecret0", nil)
	basic := func(text string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(text)) }
	for sent, want := range map[string]string{
		basic("P-1:P-2"): basic("firstSecret0:secondSecret0"),
		"Basic P-1":      "Basic firstSecret0",
		// Were P-1 swapped, the second filter would decode it and shift it out of every known spelling.
		basic("P-2") + "P-1": basic("P-2") + "P-1",
	} {
		between, _ := first.send(t, message.Field{Name: "authorization", Value: sent})
		if got, _ := second.send(t, between...); got[0].Value != want {
			t.Errorf("%q was sent as %q, want %q", sent, got[0].Value, want)
		}
	}
}

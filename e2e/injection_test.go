package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strconv"
	"testing"
)

const missingCredential = "Failed to inject credential."

func TestInjectionReplacesTheClientsCredential(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		token, u := newSecret(), startUpstream(t, nil)
		p := startProxy(t, bootstrap{
			listeners: []listener{{filters: []string{injector("{name: token}")}}},
			clusters:  []cluster{u.cluster(up)},
			secrets:   []string{staticToken("token", inline(token))},
		}.String())

		p.client(down).get("/", "Authorization", "one", "Authorization", "two", "Connection", "close").want(t, 200, "ok")
		wantEqual(t, "authorization", fmt.Sprint(u.last(t).Header.Values("Authorization")), "["+token+"]")
		wantEqual(t, "injected", p.stat("http.in.credential_injector.injected"), 1)
	})
}

func TestClientCanNeitherStripNorTraceTheCredential(t *testing.T) {
	t.Parallel()
	token, u := newSecret(), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: token}")}}},
		clusters:  []cluster{u.cluster(h1)},
		secrets:   []string{staticToken("token", inline(token))},
	}.String())
	c := p.client(h1)
	c.get("/", "Connection", "authorization").want(t, 200, "ok")
	wantEqual(t, "authorization", u.last(t).Header.Get("Authorization"), token)

	c.do(c.request(http.MethodTrace, "/", nil)).want(t, 403, "TRACE cannot carry an injected credential.")
	wantEqual(t, "requests forwarded", len(u.seen()), 1)
}

func TestInjectionKeepsTheClientsCredentialUnlessToldToOverwrite(t *testing.T) {
	t.Parallel()
	token, u := newSecret(), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injectorOf("", generic("{name: token}"))}}},
		clusters:  []cluster{u.cluster(h1)},
		secrets:   []string{staticToken("token", inline(token))},
	}.String())
	for sent, want := range map[string]string{"theirs": "theirs", "": token} {
		req := p.client(h1).request(http.MethodGet, "/", nil)
		if sent != "" {
			req.Header.Set("Authorization", sent)
		}
		p.client(h1).do(req).want(t, 200, "ok")
		wantEqual(t, "authorization", u.last(t).Header.Get("Authorization"), want)
	}
}

func TestRoutesTurnInjectionOffAndOn(t *testing.T) {
	t.Parallel()
	const filterConfig = `typed_per_filter_config: {inject: {"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, %s}}`
	routes := []string{
		mapping("match: {prefix: /off}, route: {cluster: up}", fmt.Sprintf(filterConfig, "disabled: true")),
		mapping("match: {prefix: /on}, route: {cluster: up}", fmt.Sprintf(filterConfig, "config: {}")),
		"{match: {prefix: /}, route: {cluster: up}}",
	}
	on := injector("{name: token}")
	off := "{disabled: true, " + on[1:]
	for _, tt := range []struct {
		name                 string
		downstream, upstream []string
		byDefault            bool
	}{
		{"listener", []string{on}, nil, true},
		{"listener, disabled", []string{off}, nil, false},
		{"cluster", nil, []string{on}, true},
		{"cluster, disabled", nil, []string{off}, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			u := startUpstream(t, nil)
			c := startProxy(t, bootstrap{
				listeners: []listener{{filters: tt.downstream, routes: routes}},
				clusters:  []cluster{{endpoints: []string{u.address()}, filters: tt.upstream}},
				secrets:   []string{staticToken("token", inline(newSecret()))},
			}.String()).client(h1)
			for path, want := range map[string]bool{"/on": true, "/off": false, "/": tt.byDefault} {
				c.get(path).want(t, 200, "ok")
				wantEqual(t, "injected on "+path, u.last(t).Header.Get("Authorization") != "", want)
			}
		})
	}
}

// https://github.com/envoyproxy/envoy/pull/46260
func TestTokenFileEndsInANewline(t *testing.T) {
	t.Parallel()
	token, u := newSecret(), startUpstream(t, nil)
	start := func(content string) *client {
		return startProxy(t, bootstrap{
			listeners: []listener{{filters: []string{injector("{name: token}")}}},
			clusters:  []cluster{u.cluster(h1)},
			secrets:   []string{staticToken("token", "{filename: "+strconv.Quote(writeFile(t, "token", content))+"}")},
		}.String()).client(h1)
	}

	start("\n").get("/").want(t, 401, missingCredential)
	wantEqual(t, "requests forwarded without a credential", len(u.seen()), 0)

	start(token+"\n").get("/").want(t, 200, "ok")
	wantEqual(t, "authorization", u.last(t).Header.Get("Authorization"), token)
}

// https://github.com/nolabs-ai/nono/issues/919
func TestPrefixOnACustomHeader(t *testing.T) {
	t.Parallel()
	token, u := newSecret(), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: token}", `header: x-gateway-key, header_value_prefix: "Bearer "`)}}},
		clusters:  []cluster{u.cluster(h1)},
		secrets:   []string{staticToken("token", inline(token))},
	}.String())
	p.client(h1).get("/").want(t, 200, "ok")
	wantEqual(t, "x-gateway-key", u.last(t).Header.Get("X-Gateway-Key"), "Bearer "+token)
	wantEqual(t, "authorization", u.last(t).Header.Get("Authorization"), "")
}

func TestTokenFileRotatesUnderLoad(t *testing.T) {
	t.Parallel()
	u, file := startUpstream(t, nil), writeFile(t, "token", newSecret())
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: token}")}}},
		clusters:  []cluster{u.cluster(h1)},
		secrets:   []string{staticToken("token", "{filename: "+strconv.Quote(file)+"}")},
	}.String())
	startLoad(t, []*client{p.client(h1)}, []string{"/"}).await(t, 1)

	for i := range 4 {
		token, target := newSecret(), file
		if i%2 == 1 {
			target += ".new"
		}
		if err := os.WriteFile(target, []byte(token), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := os.Rename(target, file); err != nil {
			t.Fatal(err)
		}
		eventually(t, "the new token is injected", func() bool { return u.last(t).Header.Get("Authorization") == token })
	}
}

func TestCredentialReachesNoLogOrReply(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{injector("{name: token}", "header: x-key")},
			manager: stdoutLog("key=%REQ(X-KEY)%"),
			routes: []string{`{match: {prefix: /}, route: {cluster: up},
				response_headers_to_add: [{header: {key: x-echo, value: "%REQ(X-KEY)%"}}]}`},
		}},
		clusters: []cluster{u.cluster(h1)},
		secrets:  []string{staticToken("token", inline(newSecret()))},
	}.String())
	got := p.client(h1).get("/")
	got.want(t, 200, "ok")
	wantNoSecret(t, "the reply", fmt.Sprint(got.header))
	p.stdout.waitLine(t, "key=[redacted]")
}

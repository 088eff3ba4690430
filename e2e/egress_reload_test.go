package e2e

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/sendling/sendling/internal/egress/audit"
)

// reload writes the file, and waits for the nth reload.
func (e *egress) reload(n int, lines ...string) {
	e.t.Helper()
	e.files.configure(lines...)
	eventually(e.t, "the reload", func() bool { return strings.Count(e.stderr.String(), "configuration reloaded") == n })
}

func TestAReloadChangesRulesAtOnceAndCutsNothing(t *testing.T) {
	t.Parallel()
	f, events := newEgressFolder(t), make(chan string, 1)
	idp := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, f.token) })
	api := f.startAPI(func(w http.ResponseWriter, r *http.Request) {
		for r.URL.Path == "/events" {
			_ = http.NewResponseController(w).Flush()
			select {
			case event := <-events:
				_, _ = io.WriteString(w, event)
			case <-r.Context().Done():
				return
			}
		}
	})
	secrets := "secrets: {api: {url: {url: '" + idp.URL + "'}}, other: {file: other}}"
	f.put("other", newSecret())
	e := f.serve(secrets, entryFor(api, "bearer: api, allow: [/events, /old]"))
	stream := must(e.clientOf(api.URL, h1, nil).http.Get(api.URL + "/events"))(t)
	defer stream.Body.Close()
	held := e.clientOf(api.URL, h2, nil)
	held.get("/old").want(t, 200, "")

	e.reload(1, secrets, entryFor(api, "bearer: api, allow: [/events, /new]"))
	wantEqual(t, "the withdrawn rule, on an open connection", held.get("/old").status, 403)
	held.get("/new").want(t, 200, "")
	wantEqual(t, "fetches of the token", len(idp.seen()), 1)

	load := startLoad(t, []*client{e.clientOf(api.URL, h1, nil), e.clientOf(api.URL, h2, nil)}, []string{"/new"})
	for i, fields := range []string{"bearer: other", "bearer: api", "header: {name: x-key, secret: api}"} {
		load.await(t, 20)
		e.reload(i+2, secrets, entryFor(api, fields))
	}
	load.stop()
	held.get("/").want(t, 200, "")
	wantEqual(t, "the last form", api.last(t).Header.Get("X-Key")+api.last(t).Header.Get("Authorization"), f.token)
	events <- "still here\n"
	wantEqual(t, "the stream", must(bufio.NewReader(stream.Body).ReadString('\n'))(t), "still here\n")
}

func TestABadReloadLeavesTheOldFileServing(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	c := e.clientOf(api.URL, h1, nil)
	for complaint, lines := range map[string][]string{
		`egress.yaml:2: upstreams[0].bearer`: {tokenFromFile, entryFor(api, "bearer: apo")},
		"no such file":                       {"secrets: {api: {file: tokn}}", entryFor(api, "bearer: api")},
		"address already in use":             {tokenFromFile, entryFor(api, "bearer: api, allow: [/other], local_port: '"+api.address()+"'")},
	} {
		f.configure(lines...)
		e.waitLog("the last good one goes on serving", complaint)
		c.get("/").want(t, 200, "ok")
		wantEqual(t, "authorization", api.last(t).Header.Get("Authorization"), "Bearer "+f.token)
	}
	next := newSecret()
	f.put("next", next)
	e.reload(1, "secrets: {api: {file: next}}", entryFor(api, "bearer: api"))
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "a secret that is defined anew", api.last(t).Header.Get("Authorization"), "Bearer "+next)
}

func TestAReloadShutsARemovedCallerOutOfItsTunnels(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	get := gateRequest("GET", "/", api.address())
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	nobody := rulesTunnel(e, api.address())

	e.reload(1, tokenFromFile, entryFor(api, "bearer: api"), "callers: {gone: {password: api}, kept: {password: api}}")
	wantGateRefusal(t, nobody.ask(get), 403, audit.HostNotListed, "is gone")
	gone, kept := rulesTunnel(e, api.address(), gateBasic("gone", f.token)), rulesTunnel(e, api.address(), gateBasic("kept", f.token))
	gone.ask(get).want(t, 200, "ok")

	e.reload(2, tokenFromFile, entryFor(api, "bearer: api"), "callers: {kept: {password: api}}")
	wantEqual(t, "the removed caller", gone.ask(get).status, 403)
	kept.ask(get).want(t, 200, "ok")
}

func TestAReloadGivesNoHostAnothersSecret(t *testing.T) {
	t.Parallel()
	f, theirs := newEgressFolder(t), newSecret()
	old, next := f.startAPI(nil), f.startAPI(nil)
	f.put("theirs", theirs)
	e := f.serve(tokenFromFile, entryFor(old, "bearer: api"))
	c := e.clientOf(old.URL, h1, nil)
	c.get("/").want(t, 200, "ok")

	// A server that never answers holds the reload half way, until the proxy is told to stop.
	silent := must(net.Listen("unix", socketPath(t)))(t)
	defer silent.Close()
	f.configure("secrets: {api: {file: theirs}, slow: {sds: {address: 'unix://"+silent.Addr().String()+"'}}}",
		entryFor(next, "bearer: api, header: {name: x-slow, secret: slow}"))
	defer must(silent.Accept())(t).Close()
	c.get("/")
	wantEqual(t, "the old host has seen the new one's secret", old.last(t).Header.Get("Authorization") == "Bearer "+theirs, false)
}

func TestAReloadGivesNoParentAnothersPassword(t *testing.T) {
	t.Parallel()
	f, theirs := newEgressFolder(t), newSecret()
	old := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
	f.put("theirs", theirs)
	through := func(parent string) string { return "proxy: {address: '" + parent + "', user: me, password: api}" }
	c := f.serve(tokenFromFile, through(old.address()), "upstreams: [{host: 'a.test:80'}]").clientOf("http://a.test", h1, nil)
	c.get("/")
	first := old.last(t).Header.Get("Proxy-Authorization")

	silent := must(net.Listen("unix", socketPath(t)))(t)
	defer silent.Close()
	f.configure("secrets: {api: {file: theirs}, slow: {sds: {address: 'unix://"+silent.Addr().String()+"'}}}",
		through(closedAddress(t)), "upstreams: [{host: 'a.test:80', plaintext: true, bearer: slow}]")
	defer must(silent.Accept())(t).Close()
	c.get("/")
	wantEqual(t, "the old parent has seen only its own password", old.last(t).Header.Get("Proxy-Authorization") == first, true)
}

func TestARefusedReloadLeavesTheCAFileAsItWas(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	before := string(must(os.ReadFile(f.path("ca.pem")))(t))
	f.configure(tokenFromFile, "upstreams:", rulesEntry(api.address()), rulesEntry("added.test", "local_port: '"+api.address()+"'"))
	e.waitLog("the last good one goes on serving", "egress.yaml:4: upstreams[1].local_port", "address already in use")
	wantEqual(t, "ca.pem is unchanged", string(must(os.ReadFile(f.path("ca.pem")))(t)) == before, true)
	e.clientOf(api.URL, h1, nil).get("/").want(t, 200, "ok")
}

func TestAReloadMovesASecretBetweenServersAndKinds(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	wantSent := func(token string) {
		e.clientOf(api.URL, h1, nil).get("/").want(t, 200, "ok")
		wantEqual(t, "the new token is sent", api.last(t).Header.Get("Authorization") == "Bearer "+token, true)
	}
	for i := range 2 {
		token := newSecret()
		server := newTokenDaemon(t, "token", token).start("secrets: {api: {file: token}}", "grants: [{to: {uid: ME}, secrets: [api]}]")
		e.reload(i+1, "secrets: {api: {sds: {address: 'unix://"+server.socket()+"'}}}", entryFor(api, "bearer: api"))
		wantSent(token)
	}
	e.reload(3, tokenFromFile, entryFor(api, "bearer: api"))
	wantSent(f.token)
}

func TestAReloadSwapsTwoLocalPorts(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has all of 127.0.0.0/8")
	}
	f := newEgressFolder(t)
	a, b := f.startAPI(nil), f.startAPI(nil)
	// On these addresses, nobody else takes a port that is in use on 127.0.0.1.
	first, second := strings.Replace(a.address(), "127.0.0.1", "127.0.6.1", 1), strings.Replace(a.address(), "127.0.0.1", "127.0.6.2", 1)
	file := func(ofA, ofB string) []string {
		return []string{tokenFromFile, "upstreams:", rulesEntry(a.address(), "local_port: '"+ofA+"'"), rulesEntry(b.address(), "local_port: '"+ofB+"'")}
	}
	f.serve(file(first, second)...).reload(1, file(second, first)...)
	newClient(t, first, h1, nil).get("/b").want(t, 200, "ok")
	newClient(t, second, h1, nil).get("/a").want(t, 200, "ok")
	wantEqual(t, "what arrived", a.last(t).RequestURI+b.last(t).RequestURI, "/a/b")
}

func TestShutdownClosesAnIdleInterceptedTunnelInGoodOrder(t *testing.T) {
	t.Parallel()
	f, release := newEgressFolder(t), make(chan struct{})
	api := f.startAPI(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
	})
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	idle, busy := rulesTunnel(e, api.address()), rulesTunnel(e, api.address())
	idle.ask(gateRequest("GET", "/", api.address())).want(t, 200, "")
	must(io.WriteString(busy, gateRequest("GET", "/slow", api.address())))(t)
	e.waitStat("http.intercept.downstream_rq_total", 2)

	// Were it kept until the grace ran out, the request under way would be cut with it.
	wantEqual(t, "signal", e.cmd.Process.Signal(syscall.SIGTERM), nil)
	_, _ = io.ReadAll(idle)
	close(release)
	wantEqual(t, "the request under way", busy.ask("").status, 200)
	idle.Close()
	busy.Close()
	<-e.exited
}

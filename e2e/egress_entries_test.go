package e2e

import (
	"crypto/tls"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/egress/audit"
)

func TestEgressRequestsGetTheMostSpecificEntry(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := startUpstream(t, nil)
	_, port, _ := net.SplitHostPort(api.address())
	file := []string{tokenFromFile, "callers: {ci: {password: api}, ci2: {password: api}}", "upstreams:"}
	// The widest come first, and each sends its own name.
	for _, entry := range [][2]string{
		{"*.a.localhost:*"}, {"*.a.localhost:PORT"}, {"*.b.a.localhost:*"}, {"c.b.a.localhost:*"}, {"c.b.a.localhost:*", "callers: [ci]"},
	} {
		file = append(file, fmt.Sprintf(`- {host: %q, plaintext: true, allow_addresses: [127.0.0.1], header: {name: x-entry, secret: api, prefix: "%s|"}, %s}`,
			strings.Replace(entry[0], "PORT", port, 1), entry[0]+entry[1], entry[1]))
	}
	c := dialGate(t, f.serve(file...).address("proxy"))
	ask := func(caller, host string) reply {
		return c.ask(gateRequest("GET", "http://"+host+":"+port+"/", "x", gateBasic(caller, f.token)))
	}
	for _, tc := range [][3]string{
		{"ci", "b.a.localhost", "*.a.localhost:PORT"}, {"ci", "xb.a.localhost", "*.a.localhost:PORT"}, {"ci", "x.c.b.a.localhost", "*.b.a.localhost:*"},
		{"ci2", "C.B.a.localhost.", "c.b.a.localhost:*"}, {"ci", "c.b.a.localhost", "c.b.a.localhost:*callers: [ci]"},
	} {
		ask(tc[0], tc[1]).want(t, 200, "ok")
		entry, _, _ := strings.Cut(api.last(t).Header.Get("X-Entry"), "|")
		wantEqual(t, "entry for "+tc[1], entry, tc[2])
	}
	for _, host := range []string{"a.localhost", "xa.localhost", "b.a.localhost.x.localhost"} {
		wantGateRefusal(t, ask("ci", host), 403, audit.HostNotListed)
	}
}

func TestEgressHTTPSDoesNotSlipPastAPlaintextEntry(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	e := f.serve(tokenFromFile, "upstreams:", rulesEntry("127.0.0.1:*"), fmt.Sprintf("  - {host: %q, plaintext: true, allow: [GET /open]}", api.address()))
	wantGateRefusal(t, dialGate(t, e.address("proxy")).ask(gateRequest("DELETE", api.URL+"/", "x")), 403, audit.SchemeNotListed)
	wantGateRefusal(t, e.clientOf(api.URL, h2, nil).get("/open"), 403, audit.SchemeNotListed)
	wantEqual(t, "requests upstream", len(api.seen()), 0)
}

func TestEgressAWildcardDoesNotLeadToTheProxysOwnPorts(t *testing.T) {
	t.Parallel()
	e := newEgressFolder(t).serve("upstreams: [{host: '*:*', allow_private: true}]")
	admin := strings.TrimPrefix(e.adminURL, "http://")
	for _, target := range []string{admin, strings.Replace(admin, "127.0.0.1", "localhost", 1)} {
		wantGateRefusal(t, dialGate(t, e.address("proxy")).ask(gateRequest("GET", "http://"+target+"/ready", "x")), 403, audit.AddressRefused)
	}
}

func TestEgressAuditsWhatNeverReachesTheGate(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	host := api.address()
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))

	wantGateRefusal(t, rulesTunnel(e, host).ask(gateRequest("GET", "/exec", host, "Connection: upgrade", "Upgrade: SPDY/3.1")), 403, audit.UpgradeNotAllowed, "SPDY/3.1")
	wantEqual(t, "destination", gateAudit(e.proxy, "/exec").Destination, host)
	wantEqual(t, "status", rulesTunnel(e, host).ask(gateRequest("POST", "/twice?key="+newSecret(), host, "Content-Length: 1", "Content-Length: 2")).status, 400)
	wantEqual(t, "status", rulesTunnel(e, host).ask(gateRequest("GET", "/fragment#"+newSecret(), host)).status, 400)
	if _, err := dialGate(t, e.address("proxy")).tunnel(host).startTLS(&tls.Config{ServerName: "other.test", InsecureSkipVerify: true}); err == nil {
		t.Error("a tunnel to one host took a handshake for another")
	}
	gateAudit(e.proxy, string(audit.ServerNameMismatch), "other.test")
	wantEqual(t, "malformed requests", strings.Count(e.stdout.String(), `"reason":"malformed"`), 2)
	wantEqual(t, "requests upstream", len(api.seen()), 0)

	// Apache HttpClient makes this offer with every plain GET.
	dialGate(t, e.address("proxy")).ask(gateRequest("GET", "http://"+host+"/", host, "Connection: Upgrade", "Upgrade: TLS/1.2")).want(t, 200, "ok")
	wantEqual(t, "the offer upstream", api.last(t).Header.Get("Upgrade"), "")
}

package e2e

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// requireTokenOf fails the test for any request whose token is not one of owner's.
func requireTokenOf(t *testing.T, owner string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if got := r.Header.Values("Authorization"); len(got) != 1 || !strings.HasPrefix(got[0], secretMark+owner) {
			t.Errorf("%s saw the tokens %q", owner, got)
			w.WriteHeader(http.StatusForbidden)
		}
	}
}

func TestRotationsAndAnOutageUnderLoadFailNoRequest(t *testing.T) {
	t.Parallel()
	clientCA, billingCA := newCA(t, "client CA"), newCA(t, "billing CA")
	upstreams := map[string]*upstream{
		"orders":  startUpstream(t, requireTokenOf(t, "orders")),
		"billing": startTLSUpstream(t, serverTLS(issue(t, billingCA, "billing.test"), clientCA), requireTokenOf(t, "billing")),
	}
	sds := startSDS(t)
	token := func(owner string, version int) string { return fmt.Sprint(secretMark, owner, "-", version) }
	sds.pushToken("orders", token("orders", 0))
	sds.pushToken("billing", token("billing", 0))
	sds.pushCertificate("client", issue(t, clientCA, "first"))
	sds.pushBundle("billing-ca", billingCA)

	p := startProxy(t, gateway(
		listener{routes: []string{
			"{match: {prefix: /orders}, route: {cluster: orders}}",
			"{match: {prefix: /billing}, route: {cluster: billing}}",
		}},
		cluster{name: "orders", endpoints: []string{upstreams["orders"].address()}, filters: []string{injector(fromSDS("orders"))}},
		cluster{
			name: "billing", endpoints: []string{upstreams["billing"].address()}, protocol: h2,
			filters: []string{injector(fromSDS("billing"))}, tls: mutualTLSFromSDS("client", "billing-ca"),
		},
		sds.cluster()))
	load := startLoad(t, []*client{p.client(h1), p.client(h2)}, []string{"/orders", "/billing"}, "Authorization", "the client's own")
	load.await(t, 100)
	rotateTokens := func(version int) {
		for owner, u := range upstreams {
			sds.pushToken(owner, token(owner, version))
			eventually(t, owner+" sees its new token", func() bool { return u.last(t).Header.Get("Authorization") == token(owner, version) })
		}
	}

	for version := 1; version <= 20; version++ {
		rotateTokens(version)
	}

	sds.pushCertificate("client", issue(t, clientCA, "second"))
	eventually(t, "billing sees the new certificate", func() bool { return clientName(upstreams["billing"].last(t).TLS) == "second" })

	sds.stop()
	eventually(t, "the proxy has failed to reconnect", func() bool { return p.stat("cluster.sds.upstream_cx_connect_fail") > 0 })
	load.await(t, 500)
	sds.start()
	rotateTokens(21)

	load.stop()
	t.Logf("%d requests", load.sent.Load())
}

func mutualTLSFromSDS(certificate, bundle string) string {
	return "common_tls_context: " + mapping(
		"tls_certificate_sds_secret_configs: "+list(fromSDS(certificate)),
		"validation_context_sds_secret_config: "+fromSDS(bundle))
}

func clientName(state *tls.ConnectionState) string {
	return state.PeerCertificates[0].Subject.CommonName
}

func TestReadinessWaitsForASecretAndSaysSo(t *testing.T) {
	t.Parallel()
	u, sds := startUpstream(t, nil), startSDS(t)
	p := launchProxy(t, gateway(
		listener{filters: []string{injector(fromSDS("late-token", "initial_fetch_timeout: 0s"))}}, u.cluster(h1), sds.cluster()))

	eventually(t, "the clusters are warm", func() bool { return p.admin("/ready").body == "INITIALIZING\n" })
	wantEqual(t, "/ready", p.admin("/ready").status, 503)
	wantContains(t, "/ready/waiting", p.admin("/ready/waiting").body, "late-token")
	// A client that comes early waits in the backlog, rather than be refused.
	early := dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nHost: a\r\n\r\n")

	sds.pushToken("late-token", newSecret())
	p.waitReady()
	early.reply().want(t, 200, "ok")
}

func TestWithoutItsSecretARequestIsRefused(t *testing.T) {
	t.Parallel()
	u, sds := startUpstream(t, nil), startSDS(t)
	p := startProxy(t, gateway(listener{},
		cluster{endpoints: []string{u.address()}, filters: []string{injector(fromSDS("token", "initial_fetch_timeout: 0.05s"))}},
		sds.cluster()))
	c := p.client(h1)
	c.get("/").want(t, 401, missingCredential)
	wantEqual(t, "connections to the upstream", u.connections.Load(), 0)
	p.waitLog("starting without", "token")

	sds.pushToken("token", newSecret())
	eventually(t, "the token is injected", func() bool { return c.get("/").status == 200 })

	sds.pushToken("token", "")
	eventually(t, "an emptied token is no longer injected", func() bool { return c.get("/").status == 401 })
}

func TestRequireAllBeforeReadyOutlastsTheFetchTimeout(t *testing.T) {
	t.Parallel()
	u, sds := startUpstream(t, nil), startSDS(t)
	p := launchProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector(fromSDS("token", "initial_fetch_timeout: 0.01s"))}}},
		clusters:  []cluster{u.cluster(h1), sds.cluster()},
		fields: `bootstrap_extensions: [{name: credentials, typed_config: {
			"@type": type.googleapis.com/sendling.bootstrap.v1.Credentials, require_all_before_ready: true}}]`,
	}.String())
	p.waitStat("sds.token.init_fetch_timeout", 1)
	wantEqual(t, "/ready", p.admin("/ready").status, 503)
	sds.pushToken("token", newSecret())
	p.waitReady()
}

func TestBadUpdatesAreReportedAndChangeNothing(t *testing.T) {
	t.Parallel()
	ca, token, sds := newCA(t, "CA"), newSecret(), startSDS(t)
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test"), ca), nil)
	good := issue(t, ca, "good")
	sds.pushToken("token", token)
	sds.pushCertificate("client", good)
	sds.pushBundle("ca", ca)
	p := startProxy(t, gateway(listener{}, cluster{
		endpoints: []string{u.address()}, filters: []string{injector(fromSDS("token"))}, tls: mutualTLSFromSDS("client", "ca"),
	}, sds.cluster()))

	sds.pushToken("token", newSecret()+"\r\nx-admin: true")
	sds.pushCertificate("client", &devca.Leaf{CertPEM: issue(t, ca, "bad").CertPEM, KeyPEM: good.KeyPEM})
	sds.pushToken("ca", newSecret())
	for _, name := range []string{"token", "client", "ca"} {
		eventually(t, name+" is rejected", func() bool { return p.stat("sds."+name+".update_rejected") > 0 })
		p.waitLog("warning", name)
	}
	eventually(t, "the server hears of it", func() bool { return sds.rejection.Load() != nil })
	wantNoSecret(t, "the NACK", sds.rejection.Load().(string))

	p.client(h1).get("/").want(t, 200, "ok")
	wantEqual(t, "authorization", u.last(t).Header.Get("Authorization"), token)
	wantEqual(t, "client certificate", clientName(u.last(t).TLS), "good")
}

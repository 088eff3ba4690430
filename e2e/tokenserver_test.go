package e2e

import (
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	billingAndPayroll = "secrets: {billing: {file: billing}, payroll: {file: payroll}}"
	billingForMe      = "grants: [{to: {uid: ME}, secrets: [billing]}]"
)

func TestTokenServerPushesWhatIsGrantedAndNothingElse(t *testing.T) {
	t.Parallel()
	token := newSecret()
	d := newTokenDaemon(t, "billing", token+"\n", "payroll", newSecret()).start(billingAndPayroll, "grants:",
		"- {to: {uid: ME}, secrets: ['bill*']}",
		fmt.Sprintf("- {to: {uid: ME, gid: %d}, secrets: [payroll]}", os.Getegid()+1),
		"- {to: {spiffe: 'spiffe://prod/ns/pay/sa/*'}, secrets: [payroll]}")
	d.waitReady()
	c := d.dial(nil)
	names := []string{"payroll", "billing", "billing\"\nunknown", "*"}
	world := c.watch("", names...)
	aggregated := &tokenStream{must(discoveryv3.NewAggregatedDiscoveryServiceClient(c.conn).StreamAggregatedResources(c.ctx))(t), t, names, nil}
	wantEqual(t, "asking for clusters", aggregated.Send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ClusterType}), nil)
	wantEqual(t, "asking for secrets", aggregated.Send(aggregated.answer()), nil)
	delta := must(c.DeltaSecrets(c.ctx))(t)
	wantEqual(t, "subscribing", delta.Send(&discoveryv3.DeltaDiscoveryRequest{ResourceNamesSubscribe: names}), nil)

	for removed := "billing\"\nunknown payroll"; ; removed = "" {
		world.want("billing=" + token)
		aggregated.want("billing=" + token)
		resp := must(delta.Recv())(t)
		wantEqual(t, "the number of resources", len(resp.GetResources()), 1)
		wantEqual(t, "the delta", describeSecrets(t, resp.GetResources()[0].GetResource()), "billing="+token)
		wantEqual(t, "what is removed", strings.Join(resp.GetRemovedResources(), " "), removed)
		wantEqual(t, "accepting", delta.Send(&discoveryv3.DeltaDiscoveryRequest{ResponseNonce: resp.GetNonce()}), nil)
		wantEqual(t, "the fetch", c.fetch(names...), "billing="+token)
		if strings.HasSuffix(token, "+++") {
			break
		}
		token += "+"
		d.write("payroll", newSecret())
		d.write("billing", token)
	}
	wantEqual(t, "the wildcard", c.fetch(), "")
	wantEqual(t, "a long name", c.fetch(strings.Repeat("x", 513)), "InvalidArgument")
	d.audit.waitLine(t, `"decision":"granted","secret":"billing","grant":0`, fmt.Sprint(`"uid":`, os.Geteuid()))
	d.audit.waitLine(t, `"decision":"refused","secret":"billing\"\nunknown"`)
	d.waitMetric(`envoy_source_valid{sendling_source="billing"} 1`)

	d.stop()
	world.wantEnd(codes.Unavailable)
}

func TestTokenServerWaitsForASourceAndDoesNotRepeatARejection(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t).start(billingAndPayroll, billingForMe)
	s := d.dial(nil).watch("", "billing")
	d.waitMetric("envoy_token_server_granted 1")
	wantEqual(t, "readiness without the files", d.admin("/ready").status, http.StatusServiceUnavailable)
	token := newSecret()
	d.write("billing", token)
	wantEqual(t, "the first", s.read(), "billing="+token)

	rejection := s.answer()
	rejection.ErrorDetail = status.New(codes.Internal, "cannot use "+token).Proto()
	wantEqual(t, "rejecting", s.Send(rejection), nil)
	d.log.waitLine(t, "rejected a secret", "billing")
	d.waitMetric("envoy_token_server_rejections 1")
	d.write("billing", "2")
	s.want("billing=2")
}

func TestTokenServerEmptiesEachKindAlsoForAClientThatWasAway(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "CA")
	leaf := issue(t, ca, "leaf")
	const secrets = "secrets: {token: {file: token}, leaf: {certificate: {cert: {file: pem}}}, ca: {ca_bundle: {file: pem}}, kept: {file: token}}"
	d := newTokenDaemon(t, "token", "t", "pem", string(leaf.CertPEM)+string(leaf.KeyPEM)).start(secrets, "grants: [{to: {uid: ME}, secrets: ['*']}]")
	d.waitReady()
	s := d.dial(nil).watch("", "ca", "leaf", "token")
	s.want("ca=bundle leaf=certificate token=t")
	held := s.last.GetVersionInfo()
	c := d.dial(nil)
	delta := must(c.DeltaSecrets(c.ctx))(t)
	wantEqual(t, "subscribing", delta.Send(&discoveryv3.DeltaDiscoveryRequest{ResourceNamesSubscribe: []string{"token"}}), nil)
	heldToken := must(delta.Recv())(t).GetResources()[0].GetVersion()

	wantEmptied := func(s *tokenStream) {
		s.want("ca=bundle token=")
		// Envoy would verify nobody against a bundle without a root.
		bundle, roots := new(tlsv3.Secret), x509.NewCertPool()
		wantEqual(t, "unpacking", s.last.GetResources()[0].UnmarshalTo(bundle), nil)
		wantEqual(t, "the bundle has a root", roots.AppendCertsFromPEM(bundle.GetValidationContext().GetTrustedCa().GetInlineBytes()), true)
		if _, err := leaf.TLS.Leaf.Verify(x509.VerifyOptions{Roots: roots}); err == nil {
			t.Error("the emptied bundle still trusts the leaf")
		}
		s.want("leaf=empty certificate")
	}
	d.configure("secrets: {kept: {file: token}}", "grants: [{to: {uid: ME}, secrets: [kept]}]")
	wantEmptied(s)

	// This leaves a stale socket behind.
	d.kill()
	c = d.start().dial(nil)
	d.waitReady()
	s = c.watch(held, "ca", "leaf", "token", "kept")
	wantEmptied(s)
	s.want("kept=t")
	delta = must(c.DeltaSecrets(c.ctx))(t)
	wantEqual(t, "subscribing", delta.Send(&discoveryv3.DeltaDiscoveryRequest{
		ResourceNamesSubscribe: []string{"token"}, InitialResourceVersions: map[string]string{"token": heldToken},
	}), nil)
	wantEqual(t, "the delta", describeSecrets(t, must(delta.Recv())(t).GetResources()[0].GetResource()), "token=")
}

// shortTokens is a token URL whose tokens are opaque, and last 2 seconds.
type shortTokens struct {
	*upstream
	down    atomic.Bool
	expires sync.Map
}

func startShortTokens(t *testing.T) *shortTokens {
	s := new(shortTokens)
	s.upstream = startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if s.down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		token := newSecret()
		s.expires.Store(token, time.Now().Add(2*time.Second))
		_, _ = fmt.Fprintf(w, `{"access_token": %q, "expires_in": 2}`, token)
	})
	return s
}

func (s *shortTokens) secrets() string {
	return "secrets: {billing: {url: {url: 'http://" + s.address() + "'}}}"
}

func injectingFromTokenDaemon(t *testing.T, d *tokenDaemon, up *upstream) *client {
	injecting := cluster{endpoints: []string{up.address()}, filters: []string{injector(fromSDS("billing"))}}
	return startProxy(t, gateway(listener{}, injecting, d.cluster())).client(h1)
}

func TestTokenServerSendsATTLOrElseAnEmptyTokenAtExpiry(t *testing.T) {
	t.Parallel()
	issuer := startShortTokens(t)
	d := newTokenDaemon(t).start(issuer.secrets(), billingForMe)
	timed := d.dial(nil)
	timed.node.ClientFeatures = []string{"xds.config.supports-resource-ttl", "xds.config.resource-in-sotw"}
	wrapper := new(discoveryv3.Resource)
	wantEqual(t, "unwrapping", must(timed.watch("", "billing").Recv())(t).GetResources()[0].UnmarshalTo(wrapper), nil)
	if ttl := wrapper.GetTtl().AsDuration(); ttl <= 0 || ttl > 2*time.Second {
		t.Errorf("the TTL is %v", ttl)
	}
	untilEmpty := func(s *tokenStream) {
		for s.read() != "billing=" {
			_ = s.Send(s.answer())
		}
	}
	plain := d.dial(nil).watch("", "billing")
	wantContains(t, "the token", plain.read(), secretMark)
	held := plain.last.GetVersionInfo()
	issuer.down.Store(true)
	_ = plain.Send(plain.answer())
	untilEmpty(plain)

	// The next server never sees that token, and still knows that it is over.
	d.stop()
	d.start().dial(nil).watch(held, "billing").want("billing=")
}

func TestTokenServerRestartedInAnOutageTakesNothingAway(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t, "billing", "1").start(billingAndPayroll, billingForMe)
	s := d.dial(nil).watch("", "billing")
	s.want("billing=1")
	d.stop()
	wantEqual(t, "removing", os.Remove(filepath.Join(d.folder, "billing")), nil)
	s = d.start().dial(nil).watch(s.last.GetVersionInfo(), "billing")
	d.audit.waitLine(t, "granted")
	d.log.waitLine(t, "source failed", "billing")
	d.write("billing", "2")
	s.want("billing=2")
}

func TestProxyStopsInjectingWhenItsGrantIsWithdrawn(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t, "billing", newSecret()).start(billingAndPayroll, billingForMe)
	c := injectingFromTokenDaemon(t, d, startUpstream(t, nil))
	c.get("/").want(t, http.StatusOK, "ok")
	withdrawn := time.Now()
	d.configure(billingAndPayroll)
	eventually(t, "the proxy has no token", func() bool { return c.get("/").status == http.StatusUnauthorized })
	t.Logf("injection stopped %v after the file was written", time.Since(withdrawn))
	d.configure(billingAndPayroll, billingForMe)
	eventually(t, "the proxy has the token again", func() bool { return c.get("/").status == http.StatusOK })

	d.stop()
	c.get("/").want(t, http.StatusOK, "ok")
	d.start(billingAndPayroll)
	eventually(t, "the proxy learns what changed while it was away", func() bool { return c.get("/").status == http.StatusUnauthorized })
}

func TestProxyStopsInjectingAtExpiryWithTheTokenServerDead(t *testing.T) {
	t.Parallel()
	issuer, up := startShortTokens(t), startUpstream(t, nil)
	d := newTokenDaemon(t).start(issuer.secrets(), billingForMe)
	c := injectingFromTokenDaemon(t, d, up)
	c.get("/").want(t, http.StatusOK, "ok")
	d.kill()
	eventually(t, "the proxy has no token", func() bool { return c.get("/").status == http.StatusUnauthorized })
	end, _ := issuer.expires.Load(up.last(t).Header.Get("Authorization"))
	t.Logf("injection stopped %v after the token's end", time.Since(end.(time.Time)))
}

func TestTokenServerKeepsTwoSecondTokensFreshForAMinute(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes a minute")
	}
	t.Parallel()
	issuer := startShortTokens(t)
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if end, ok := issuer.expires.Load(r.Header.Get("Authorization")); !ok || time.Now().After(end.(time.Time)) {
			http.Error(w, "the token is unknown or has expired", http.StatusForbidden)
		}
	})
	c := injectingFromTokenDaemon(t, newTokenDaemon(t).start(issuer.secrets(), billingForMe), up)
	pace := time.Tick(10 * time.Millisecond)
	for start := time.Now(); time.Since(start) < time.Minute && !t.Failed(); <-pace {
		c.get("/").want(t, http.StatusOK, "")
	}
	t.Logf("%d requests with %d tokens", len(up.seen()), len(issuer.seen()))
}

func TestTokenServerKeepsTheOldConfigurationIfTheNewIsBad(t *testing.T) {
	t.Parallel()
	issuer := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "fetched") })
	const all = "grants: [{to: {uid: ME}, secrets: ['*']}]"
	secrets := func(billing string) string {
		return "secrets: {billing: " + billing + ", fetched: {url: {url: 'http://" + issuer.address() + "'}}}"
	}
	d := newTokenDaemon(t, "billing", "1", "other", "2").start(secrets("{file: billing}"), all)
	d.waitReady()
	s := d.dial(nil).watch("", "billing", "fetched")
	s.want("billing=1 fetched=fetched")
	for complaint, lines := range map[string][]string{
		"sds.yaml:4":           {secrets("{file: billing}"), "grant: []"},
		"http 127.0.0.1:0":     {secrets("{file: billing}"), "http: [{listen: '127.0.0.1:0'}]"},
		"would be a CA bundle": {secrets("{ca_bundle: {file: billing}}"), all},
		"new source gave none": {secrets("{file: misspelt}"), all},
	} {
		d.configure(lines...)
		d.log.waitLine(t, "the old one stays", complaint)
	}
	d.waitMetric("envoy_token_server_config_stale 1")
	d.configure(secrets("{file: other}"), all)
	s.want("billing=2")
	wantEqual(t, "SIGHUP", d.cmd.Process.Signal(syscall.SIGHUP), nil)
	d.waitMetric("envoy_token_server_reloads 2")
	wantEqual(t, "fetches of the unchanged source", len(issuer.seen()), 1)

	output, code := run(t, "sds", "-c", filepath.Join(d.folder, "sds.yaml"))
	wantEqual(t, "a second server's exit code", code, 1)
	wantContains(t, "its complaint", output, "sds.sock: it is in use")
	wantEqual(t, "the first still serves", d.dial(nil).fetch("billing"), "billing=2")
}

func TestTokenServerBoundsItsStreams(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t, "billing", "1").start(billingAndPayroll, billingForMe, "max_streams: 1")
	c := d.dial(nil)
	s := c.watch("", "billing")
	s.want("billing=1")
	wantEqual(t, "one call too many", c.fetch("billing"), "ResourceExhausted")
	for i := range 1000 {
		s.names = append(s.names, fmt.Sprint(i))
	}
	wantEqual(t, "asking for too many names", s.Send(s.answer()), nil)
	s.wantEnd(codes.ResourceExhausted)
	wantEqual(t, "a call in its place", c.fetch("billing"), "billing=1")

	// A call has its place, or is refused, before its request has come.
	unfinished := func() grpc.ClientStream {
		return must(c.conn.NewStream(c.ctx, &grpc.StreamDesc{ClientStreams: true}, secretv3.SecretDiscoveryService_FetchSecrets_FullMethodName))(t)
	}
	unfinished()
	d.waitMetric("envoy_token_server_streams_active 1")
	wantEqual(t, "another unfinished call", status.Code(unfinished().RecvMsg(new(discoveryv3.DiscoveryResponse))), codes.ResourceExhausted)
}

func TestTokenServerCheck(t *testing.T) {
	t.Parallel()
	for _, example := range must(filepath.Glob("../examples/sds*.yaml"))(t) {
		output, code := run(t, "sds", "--check", "-c", must(filepath.Abs(example))(t))
		wantEqual(t, example+": "+output, code, 0)
	}
	output, code := run(t, "sds", "--check", "-c", writeFile(t, "sds.yaml", `listen: 127.0.0.1:0
http: [{listen: "0.0.0.0:0"}]
secrets: {billing: {file: token}}
jwt_providers: {ci: {issuer: "http://ci.invalid"}}
grants:
- {to: {}, secrets: [biling]}
- {to: {jwt: {provider: ci}, spiffe: ""}, secrets: ["kubernetes://web"]}
- {to: {service_account: pay/api}}
`))
	wantEqual(t, "exit code", code, 1)
	wantContains(t, "the report", output, "sds.yaml:1: listen: host:port requires tls", "sds.yaml:2: http[0].listen: plain HTTP",
		"an audience is required", "keys cannot be discovered", "sds.yaml:6: grants[0].to: it names no callers", `did you mean "billing"?`,
		"would match everyone", "not a SPIFFE ID", "only with a kubernetes section", "reviewed only for an audience")
}

package secret_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func fromSDS(t *testing.T, name string, settings ...string) *tlsv3.SdsSecretConfig {
	return compiletest.Parse(t, new(tlsv3.SdsSecretConfig), fmt.Sprintf(
		`name: %q sds_config {api_config_source {api_type: GRPC grpc_services {envoy_grpc {cluster_name: "sds"}}} %s}`,
		name, strings.Join(settings, " ")))
}

func fromFile(t *testing.T, name, path string) *tlsv3.SdsSecretConfig {
	return compiletest.Parse(t, new(tlsv3.SdsSecretConfig), fmt.Sprintf(`name: %q sds_config {path_config_source {path: %q}}`, name, path))
}

func trustSecret(t *testing.T, name, body string) *tlsv3.Secret {
	return compiletest.Parse(t, new(tlsv3.Secret), fmt.Sprintf("name: %q validation_context {%s}", name, body))
}

func accept(t *testing.T, script xdstest.Script) *xdstest.Stream {
	stream := <-script
	stream.Recv(t)
	return stream
}

func awaitRequest(t *testing.T, server *xdstest.Server, what string, matches func(*discoveryv3.DiscoveryRequest) bool) {
	t.Helper()
	xdstest.Eventually(t, what, func() bool { return slices.ContainsFunc(server.Requests(), matches) })
}

func TestRotationAndOutage(t *testing.T) {
	server, leaf := xdstest.NewServer(t), issue(t, newCA(t), devca.Subject{})
	push := func(n int) {
		server.Set(fmt.Sprint(n), tokenSecret("token", inline(fmt.Sprint("hunter", n))), certificateSecret("cert", leaf))
	}
	push(0)
	f := newFixture(t, server)
	token, cert := f.Token(f.s, fromSDS(t, "token")), f.Certificate(f.s, fromSDS(t, "cert"))
	f.Token(f.s, fromSDS(t, xdstest.Forbidden))
	f.start()
	first := load(t, cert)
	for n := 1; n <= 20; n++ {
		push(n)
		awaitToken(t, token, fmt.Sprint("hunter", n))
	}
	f.awaitCount("sds.forbidden.update_failure")
	if f.counter("sds.token.update_failure") > 0 {
		t.Error("a forbidden name broke another's stream")
	}

	server.Stop()
	f.awaitCount("sds.token.update_failure")
	wantToken(t, token, "hunter20")
	push(21)
	server.Start()
	awaitToken(t, token, "hunter21")
	if load(t, cert) != first {
		t.Error("an unchanged certificate got a new pointer")
	}

	f.Close()
	if f.log.Count(`InvalidArgument: \"not authorised\\nfor this 100% private name\"`) == 0 || f.log.Count("hunter") > 0 {
		t.Errorf("log = %s, want the server's words as text, and no value", &f.log)
	}
}

func TestUsersShareASubscription(t *testing.T) {
	server := xdstest.NewServer(t)
	server.Set("1", tokenSecret("token", inline("one")))
	f := newFixture(t, server)
	h := f.Token(f.s, fromSDS(t, "token"))
	f.start()
	awaitToken(t, h, "one")
	<-f.resource.Gates()[0].Settled()

	second := compiletest.NewResource(t)
	if f.Token(second.Scope(), fromSDS(t, "token", "initial_fetch_timeout {seconds: 1} resource_api_version: V3")) != h || !second.Gates()[0].IsOpen() {
		t.Error("a new fetch timeout lost the secret")
	}
	f.discovery.Update(f.resource.Release)
	server.Set("2", tokenSecret("token", inline("two")))
	awaitToken(t, h, "two")
	if server.Streams() != 1 {
		t.Errorf("%d streams, want 1", server.Streams())
	}
	f.discovery.Update(second.Release)
	xdstest.Eventually(t, "the stream's end", func() bool { return server.Streams() == 0 })
}

func TestABadUpdateIsReportedEverywhere(t *testing.T) {
	server := xdstest.NewServer(t)
	server.Set("1", tokenSecret("token", inline("hunter1")))
	f := newFixture(t, server)
	f.Define(f.s, tokenSecret("static", inline("hunter0")))
	h := f.Token(f.s, fromSDS(t, "token"))
	f.start()
	awaitToken(t, h, "hunter1")

	server.Set("2", tokenSecret("token", inline("hunter2\x00x")))
	awaitRequest(t, server, "a NACK", func(req *discoveryv3.DiscoveryRequest) bool {
		return req.GetVersionInfo() == "1" && strings.Contains(req.GetErrorDetail().GetMessage(), `secret "token": generic_secret.secret: the token has`)
	})
	wantToken(t, h, "hunter1")
	dump := f.Dump()
	if got := dump.GetDynamicActiveSecrets()[0]; got.GetVersionInfo() != "1" || got.GetErrorState().GetVersionInfo() != "2" ||
		got.GetClientStatus() != adminv3.ClientResourceStatus_NACKED || len(dump.GetStaticSecrets()) != 1 {
		t.Errorf("dump = %v", dump)
	}
	if f.counter("sds.token.update_rejected") == 0 || f.log.Count(`level=WARN msg="update rejected`) != 1 {
		t.Errorf("the rejection is not counted, or not warned of once: %s", &f.log)
	}
	wire, err := proto.Marshal(dump)
	check(t, err)
	_, err = protojson.Marshal(dump)
	check(t, err)
	if shown := string(wire) + f.log.String() + fmt.Sprint(server.Requests()); strings.Contains(shown, "hunter") {
		t.Errorf("a value shows in %q", shown)
	}

	server.Set("3", tokenSecret("token", inline("hunter1")))
	awaitRequest(t, server, "an ACK", func(req *discoveryv3.DiscoveryRequest) bool { return req.GetVersionInfo() == "3" })
	if got := f.Dump().GetDynamicActiveSecrets()[0]; got.GetErrorState() != nil || got.GetVersionInfo() != "3" {
		t.Errorf("dump after a good update = %v", got)
	}
}

func TestPushedValidationContexts(t *testing.T) {
	a, b := domain("a", newCA(t).PEM()), domain("b", newCA(t).PEM())
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		f := newFixture(t, script)
		h := f.Trust(f.s, fromSDS(t, "ALL"))
		f.start()
		stream := accept(t, script)
		stream.Push(t, "1", trustSecret(t, "ALL", spiffeValidator(a+b)))
		first := load(t, h)

		for want, pushed := range map[string]*tlsv3.Secret{
			"require_signed_certificate_timestamp": trustSecret(t, "ALL", "require_signed_certificate_timestamp {value: true}"),
			"is not an object identifier":          trustSecret(t, "ALL", san("OTHER_NAME", `exact: "x"`)),
			"trusted_ca: it is empty":              trustSecret(t, "ALL", trustedCA()),
			"used as a validation context":         tokenSecret("ALL", inline("x")),
			"validation_context: it is not set":    {Name: "ALL"},
		} {
			if got := stream.Push(t, "2", pushed).GetErrorDetail().GetMessage(); !strings.Contains(got, want) {
				t.Errorf("NACK = %q, want %q", got, want)
			}
		}
		stream.Push(t, "3")
		stream.Push(t, "4", xdstest.WithTTL(t, "ALL", time.Second, trustSecret(t, "ALL", spiffeValidator(b+a))))
		if time.Sleep(time.Minute); load(t, h) != first || len(first.TrustDomains) != 2 {
			t.Error("the value changed through bad updates, an empty list, a new order or a TTL")
		}
		stream.Push(t, "5", trustSecret(t, "ALL", spiffeValidator(a)))
		if domains := load(t, h).TrustDomains; len(domains) != 1 || domains["a"] == nil {
			t.Errorf("domains = %v, want a alone", domains)
		}
	})
}

func TestAUserVetsUpdatesUntilItIsReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script, picky := make(xdstest.Script), compiletest.NewResource(t)
		f := newFixture(t, script)
		h := f.Token(f.s, fromSDS(t, "token"))
		h.Vet(picky.Scope(), func(s compile.Scope, update *secret.Token) {
			if update.Value() != "good" {
				s.Fail("it will not do", "send another")
			}
		})
		f.start()
		stream := accept(t, script)
		stream.Push(t, "1", tokenSecret("token", inline("good")))
		if got := stream.Push(t, "2", tokenSecret("token", inline("other"))).GetErrorDetail().GetMessage(); !strings.Contains(got, "it will not do") {
			t.Errorf("NACK = %q", got)
		}
		wantToken(t, h, "good")
		picky.Release()
		stream.Push(t, "3", tokenSecret("token", inline("other")))
		wantToken(t, h, "other")
	})
}

func TestLeavingATokenOutKeepsItAndIsWarnedOf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		f := newFixture(t, script)
		h := f.Token(f.s, fromSDS(t, "token"))
		f.start()
		stream := accept(t, script)
		stream.Push(t, "1")
		stream.Push(t, "2", tokenSecret("token", inline("good")))
		stream.Push(t, "3")
		stream.Push(t, "4")
		if wantToken(t, h, "good"); f.log.Count(`level=WARN msg="the server's answer leaves out`) != 1 {
			t.Errorf("log = %s, want one warning", &f.log)
		}
	})
}

func TestAServerWithdrawsAToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		f := newFixture(t, script)
		h := f.Token(f.s, fromSDS(t, "token"))
		f.start()
		stream, good := accept(t, script), tokenSecret("token", inline("good"))
		for _, empty := range []*tlsv3.Secret{tokenSecret("token", inline("")), tokenSecret("token", nil), {Name: "token"}} {
			stream.Push(t, "1", good)
			wantToken(t, h, "good")
			if answer := stream.Push(t, "2", empty); answer.GetErrorDetail() != nil {
				t.Errorf("%v was rejected: %v", empty, answer)
			}
			wantToken(t, h, missing)
		}
		for range 2 {
			stream.Push(t, "3", xdstest.WithTTL(t, "token", time.Minute, good))
			stream.End()
			time.Sleep(time.Minute - time.Nanosecond)
			wantToken(t, h, "good")
			time.Sleep(time.Nanosecond)
			synctest.Wait()
			wantToken(t, h, missing)
			stream = accept(t, script)
		}
	})
}

func TestInitialFetchTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		f := newFixture(t, script)
		for _, setting := range []string{"initial_fetch_timeout {seconds: 2}", "", "initial_fetch_timeout {}"} {
			f.Token(f.s, fromSDS(t, "token", setting))
		}
		time.Sleep(time.Hour)
		f.start()
		gates, start := f.resource.Gates(), time.Now()
		for i, want := range []time.Duration{2 * time.Second, 15 * time.Second} {
			if <-gates[i].Settled(); time.Since(start) != want || gates[i].String() != `token "token": no answer yet from cluster "sds"` {
				t.Errorf("gate %v settled after %v, want %v", gates[i], time.Since(start), want)
			}
		}
		stream := accept(t, script)
		stream.Push(t, "1")
		if time.Sleep(time.Hour); gates[2].IsSettled() || !strings.Contains(gates[2].String(), "does not include it") {
			t.Errorf("gate without a limit: %v, settled %t", gates[2], gates[2].IsSettled())
		}
		if f.counter("sds.token.init_fetch_timeout") != 2 || len(f.Dump().GetDynamicWarmingSecrets()) != 1 {
			t.Errorf("timeouts = %d, dump = %v", f.counter("sds.token.init_fetch_timeout"), f.Dump())
		}
		if stream.Push(t, "2", tokenSecret("token", inline("a\nb"))); !gates[2].IsSettled() || gates[2].IsOpen() {
			t.Error("a rejection must end the wait, and open nothing")
		}
		if stream.Push(t, "3", tokenSecret("token", inline("late"))); !gates[0].IsOpen() || !gates[2].IsOpen() {
			t.Error("a late secret must open every gate")
		}
	})
}

func TestFilesNamedOverSDS(t *testing.T) {
	old, late := filepath.Join(t.TempDir(), "old"), filepath.Join(t.TempDir(), "not-yet", "token")
	replace(t, old, "one")
	script := make(xdstest.Script)
	f := newFixture(t, script)
	h := f.Token(f.s, fromSDS(t, "token"))
	f.start()
	stream := accept(t, script)
	stream.Push(t, "1", tokenSecret("token", file(old)))
	wantToken(t, h, "one")

	if stream.Push(t, "2", tokenSecret("token", file(late))).GetErrorDetail() == nil {
		t.Error("a missing file was acknowledged")
	}
	replace(t, old, "two")
	awaitToken(t, h, "two")
	replace(t, late, "three")
	awaitToken(t, h, "three")
	replace(t, late, "four")
	awaitToken(t, h, "four")
}

func discoveryFile(name, token string) string {
	return fmt.Sprintf(`resources:
- "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
  name: %s
  generic_secret: {secret: {inline_string: %q}}
`, name, token)
}

func TestSecretsFromADiscoveryFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sds.yaml")
	replace(t, path, discoveryFile("token", "one"))
	f := newFixture(t, nil)
	h := f.Token(f.s, fromFile(t, "token", path))
	wantToken(t, h, "one")
	f.start()

	replace(t, path, "resources: [")
	f.awaitCount("sds.token.update_rejected")
	check(t, os.Remove(path))
	f.awaitCount("sds.token.update_failure")
	wantToken(t, h, "one")
	replace(t, path, discoveryFile("token", "two"))
	awaitToken(t, h, "two")
}

func TestADiscoveryFileMayBeFilledLater(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sds.yaml")
	replace(t, path, "resources: []")
	f := newFixture(t, nil)
	h := f.Token(f.s, fromFile(t, "token", path))
	f.start()
	if h.State().Held {
		t.Error("there is a token before the file has one")
	}
	replace(t, path, discoveryFile("token", "one"))
	awaitToken(t, h, "one")
}

func TestABadDiscoveryFileIsAProblem(t *testing.T) {
	for content, want := range map[string]string{
		"":                             "no such file",
		"resourcez: []":                "sds.yaml:1",
		discoveryFile("other", "x"):    `no resource is named "token"; the file has ["other"]`,
		discoveryFile("token", "a\nb"): "cannot be a header's value",
	} {
		path := filepath.Join(t.TempDir(), "sds.yaml")
		if content != "" {
			replace(t, path, content)
		}
		f := newFixture(t, nil)
		f.Token(f.s, fromFile(t, "token", path))
		compiletest.WantProblem(t, f.resource, "sds_config.path_config_source: ")
		compiletest.WantProblem(t, f.resource, want)
	}
}

func TestASecretThatIsAwaitedForEverIsStillExplained(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		f := newFixture(t, script)
		cfg := fromSDS(t, "kubernetes://ca", "initial_fetch_timeout {}")
		f.resource.Name(`listener "in"`)
		f.Trust(f.s, cfg)
		other := compiletest.NewResource(t)
		other.Name(`cluster "api"`)
		f.Trust(other.Scope().NewPart().Scope(), cfg)
		f.start()
		accept(t, script)
		gate := f.resource.Gates()[0]
		if time.Sleep(14 * time.Second); strings.Contains(gate.String()+f.log.String(), "likely causes") {
			t.Errorf("causes are guessed at too soon: %v", gate)
		}
		time.Sleep(2 * time.Second)
		for where, text := range map[string]string{
			"gate": gate.String(), "overview": f.Overview()[0].Problem, "log": strings.ReplaceAll(f.log.String(), `\"`, `"`),
		} {
			if !strings.Contains(text, `needed by cluster "api", listener "in"; likely causes: istiod serves a CA bundle only under`) {
				t.Errorf("the %s has: %s", where, text)
			}
		}
		if gate.IsSettled() {
			t.Error("the wait has ended")
		}

		late := compiletest.NewResource(t)
		late.Name(`cluster "late"`)
		if f.Trust(late.Scope(), cfg); !strings.Contains(gate.String(), "late") {
			t.Errorf("a later user is not named: %v", gate)
		}
		if late.Release(); strings.Contains(gate.String(), "late") {
			t.Errorf("a user that has gone is named: %v", gate)
		}
	})
}

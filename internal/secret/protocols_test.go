package secret_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

const (
	sotwAPI  = `api_type: GRPC grpc_services {envoy_grpc {cluster_name: "sds"}}`
	deltaAPI = `api_type: DELTA_GRPC grpc_services {envoy_grpc {cluster_name: "sds"}}`
	restAPI  = `api_type: REST cluster_names: "sds" refresh_delay {nanos: 10000000} request_timeout {seconds: 60}`
)

// viaAPI returns a function that names secrets of a server, on the aggregated stream or not.
func (f *fixture) viaAPI(api string, aggregated bool) func(name string, settings ...string) *tlsv3.SdsSecretConfig {
	source := "api_config_source {" + api + "}"
	if aggregated {
		source = "ads {}"
		f.discovery.UseADS(compiletest.NewResource(f.t).Scope(), compiletest.Parse(f.t, new(corev3.ApiConfigSource), api))
	}
	return func(name string, settings ...string) *tlsv3.SdsSecretConfig {
		return compiletest.Parse(f.t, new(tlsv3.SdsSecretConfig), fmt.Sprintf("name: %q sds_config {%s %s}", name, source, strings.Join(settings, " ")))
	}
}

func (f *fixture) hasStatistics(prefix string) bool {
	return slices.ContainsFunc(f.stats.Counters(), func(e stats.Entry[stats.Counter]) bool { return strings.HasPrefix(e.Name, prefix) })
}

func TestSecretsOverEveryProtocol(t *testing.T) {
	leaf := issue(t, newCA(t), devca.Subject{})
	tests := []struct {
		name, api  string
		aggregated bool
		// afterRemoval is the token once the server has deleted it.
		afterRemoval string
	}{
		{"state of the world", sotwAPI, false, "three"},
		{"ADS", sotwAPI, true, "three"},
		{"delta", deltaAPI, false, missing},
		{"delta ADS", deltaAPI, true, missing},
		{"REST", restAPI, false, "three"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			server := xdstest.NewServer(t)
			push := func(token string) {
				server.Set(token, tokenSecret("token", inline(token)), certificateSecret("cert", leaf))
			}
			push("one")
			f := newFixture(t, server)
			named := f.viaAPI(tt.api, tt.aggregated)
			token, cert := f.Token(f.s, named("token")), f.Certificate(f.s, named("cert"))
			f.start()
			awaitToken(t, token, "one")
			first := load(t, cert)
			<-f.resource.Gates()[1].Settled()

			// A successor that differs in its timeout alone has the secrets at once, and keeps them coming.
			successor := compiletest.NewResource(t)
			var again *secret.Handle[secret.Certificate]
			f.discovery.Update(func() {
				f.Token(successor.Scope(), named("token"))
				again = f.Certificate(successor.Scope(), named("cert", "initial_fetch_timeout {seconds: 99}"))
				check(t, successor.Start())
				f.resource.Release()
			})
			if again != cert || !successor.Gates()[1].IsOpen() {
				t.Error("a new fetch timeout lost the certificate")
			}
			push("two")
			awaitToken(t, token, "two")

			server.Stop()
			push("three")
			server.Start()
			awaitToken(t, token, "three")

			server.Set("none")
			xdstest.Eventually(t, "the removal", func() bool {
				all := f.discovery.Status()
				return all[0].Version == "none" && all[1].Version == "none"
			})
			if wantToken(t, token, tt.afterRemoval); load(t, cert) != first {
				t.Error("the certificate did not stay")
			}

			if !f.hasStatistics("sds.token.") {
				t.Error("the token has no statistics")
			}
			if f.discovery.Update(successor.Release); f.hasStatistics("sds.") || len(f.discovery.Status()) > 0 {
				t.Errorf("statistics or subscriptions outlive the last user: %v", f.discovery.Status())
			}
		})
	}
}

func TestAUserThatIsRefusedAsksForNoSecret(t *testing.T) {
	f := newFixture(t, make(xdstest.Script))
	f.start()
	refused := compiletest.NewResource(t)
	f.discovery.Update(func() { f.Token(refused.Scope(), fromSDS(t, "token")) })
	if got := f.discovery.Status(); len(got) > 0 {
		t.Errorf("subscriptions before the start = %v", got)
	}
	if f.discovery.Update(refused.Release); f.hasStatistics("sds.") || len(f.Dump().GetDynamicWarmingSecrets()) > 0 {
		t.Error("the secret left a trace")
	}
}

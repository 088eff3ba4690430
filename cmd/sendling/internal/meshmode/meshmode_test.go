package meshmode

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/proxy"
)

// compileValid returns a plan whose bootstrap the proxy accepts. Nothing is started.
func compileValid(t *testing.T, host Host, variables ...string) Plan {
	t.Helper()
	host.Environ = append(strings.Fields("PROXY_WORKLOAD_INFO=shop/vm/web XDS_ROOT_CA=SYSTEM CA_ROOT_CA=SYSTEM SENDLING_DNS_RESOLVERS=127.0.0.1"), variables...)
	plan, err := Compile(host)
	if err != nil {
		t.Fatal(err)
	}
	bootstrap, err := config.Read(config.Source{YAML: plan.Bootstrap})
	if err == nil {
		err = proxy.Validate(bootstrap, proxy.WithEnvironment(func(name string) (string, bool) {
			value, set := newEnvironment(host.Environ).values[name]
			return value, set
		}))
	}
	if err != nil {
		t.Fatalf("with %q: %v\n%s", variables, plan.Explain(err), plan.Bootstrap)
	}
	return plan
}

func TestVariablesReachTheBootstrap(t *testing.T) {
	for _, tt := range []struct{ variables, has, lacks string }{
		{"", `address: "::", port_value: 15008, ipv4_compat: true`, "Socks5"},
		{"", `addresses: ["127.0.0.1:15053", "[::1]:15053"]`, ""},
		{"", "own_ports: [15008, 15006, 15001, 15002]", ""},
		{"IPV6_ENABLED=false", "disable_ipv6: true", "::"},
		{"UNSTABLE_ENABLE_SOCKS5=true", `address: "127.0.0.1", port_value: 15080`, ""},
		{"ENABLE_PROXY=false", "15053", "15008"},
		{"ISTIO_META_DNS_CAPTURE=no", "", "15053"},
		{"ISTIO_META_DNS_PROXY_ADDR=localhost:53", `["127.0.0.1:53", "[::1]:53"]`, ""},
		{"SENDLING_ADMIN_ADDRESS=off", "", "admin:"},
		{`PROXY_CONFIG={"discoveryAddress":"plane.test:1","statsPort":9}`, `authority: "plane.test:1"`, "15020"},
		{`PROXY_CONFIG={"proxyMetadata":{"ISTIO_META_A":"low"}} ISTIO_META_A=high`, `"A": "high"`, "low\""},
		{"KUBERNETES_SERVICE_HOST=x", `address: "istiod.istio-system.svc:15012"`, "localhost:"},
		{"XDS_ADDRESS=http://[::1]:15010", `authority: "[::1]:15010"`, "CredentialInjector"},
		{"SECRET_TTL=2d12h", "lifetime: 216000s", ""},
		{"TRUST_DOMAIN=prod", "spiffe://prod/ns/shop/sa/web", ""},
		{"AUTH_TOKEN=/since/deleted", `{file: "/since/deleted"}`, "{env: AUTH_TOKEN}"},
		{"TOKEN_URL=https://t.test/?format=full TOKEN_AUDIENCE=a&b", "?format=full&audience=a%26b", "istio-token"},
		{"PACKET_MARK=0xffffffff", "int_value: 4294967295", "packet_mark: 0"},
		{"ENABLE_ORIG_SRC=false", `original_source: "OFF"`, ""},
		{"KEEPALIVE_ENABLED=false KEEPALIVE_TIME=9", "keepalive_probes: 0", "keepalive_time"},
		{"KEEPALIVE_TIME=1m KEEPALIVE_INTERVAL=5 KEEPALIVE_RETRIES=2", "keepalive_time: 60", ""},
		{"POOL_UNUSED_RELEASE_TIMEOUT=1500ms POOL_MAX_STREAMS_PER_CONNECTION=7", "idle_timeout: 1.5s", ""},
		{"HTTP2_STREAM_WINDOW_SIZE=65535 HTTP2_CONNECTION_WINDOW_SIZE=131072", "initial_stream_window_size: 65535", "16777216"},
		{"NETWORK=n CLUSTER_DOMAIN=d NODE_NAME=node LOCALHOST_APP_TUNNEL=false ENABLE_RESPONSE_BAGGAGE=false", "disable_response_baggage: true", ""},
		{"LOCAL_XDS={}", "environment_variable: LOCAL_XDS", "ads_config"},
		{"SENDLING_SPIFFE_SOCKET=unix:///run/agent.sock SENDLING_SPIFFE_ID=spiffe://a/b", "spiffe_bundle", "istio_ca"},
		{"SENDLING_XDS_CLIENT_CERTIFICATE=false", "CredentialInjector", "identity-if-valid"},
	} {
		got := compileValid(t, Host{IPv6: true}, strings.Fields(tt.variables)...).Bootstrap
		if !strings.Contains(got, tt.has) || tt.lacks != "" && strings.Contains(got, tt.lacks) {
			t.Errorf("with %s, want %q and no %q:\n%s", tt.variables, tt.has, tt.lacks, got)
		}
	}
}

func TestAFlagComesBeforeItsVariable(t *testing.T) {
	got := compileValid(t, Host{Addresses: map[string]string{"hbone": ":7"}}, "SENDLING_HBONE_ADDRESS=off").Bootstrap
	if !strings.Contains(got, `address: "0.0.0.0", port_value: 7}`) {
		t.Error(got)
	}
}

func TestTheMeshFileLiesUnderProxyConfig(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.MkdirAll("etc/istio/config", 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(meshConfigFile, []byte("{trustDomain: x, defaultConfig: {concurrency: 3, proxyAdminPort: 8}}"), 0o600); err != nil {
		t.Fatal(err)
	}
	plan := compileValid(t, Host{}, "PROXY_CONFIG=proxyAdminPort: 9")
	if plan.Concurrency != 3 || !strings.Contains(plan.Bootstrap, "port_value: 9}") {
		t.Errorf("%+v", plan)
	}
}

func TestDrainTime(t *testing.T) {
	const grace = "TERMINATION_GRACE_PERIOD_SECONDS="
	for variables, want := range map[string]time.Duration{
		"": 5 * time.Second, grace + "30": 25 * time.Second, grace + "10": 9 * time.Second, grace + "0": time.Second,
		grace + "30 CONNECTION_TERMINATION_DEADLINE=1m": time.Minute,
	} {
		if got := compileValid(t, Host{}, strings.Fields(variables)...).DrainTime; got != want {
			t.Errorf("with %q: %v, want %v", variables, got, want)
		}
	}
}

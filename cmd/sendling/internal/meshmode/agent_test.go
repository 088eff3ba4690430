package meshmode

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const podVariables = "POD_NAME=gw-0 POD_NAMESPACE=egress SERVICE_ACCOUNT=gw INSTANCE_IP=192.0.2.1 "

func mount(t *testing.T, path, content string) {
	t.Helper()
	if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		t.Fatal(err)
	}
}

func compileGateway(t *testing.T, variables string) Plan {
	t.Helper()
	host := Host{Role: Gateway, IPv6: true, IPs: []netip.Addr{netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("192.0.2.1")}}
	return compileValid(t, host, strings.Fields(podVariables+variables)...)
}

func TestAPodsVariablesReachTheBootstrap(t *testing.T) {
	for _, tt := range []struct{ variables, has, lacks string }{
		{"", `id: "router~192.0.2.1~gw-0.egress~egress.svc.cluster.local"`, "15008"},
		{"", `"INSTANCE_IPS": "192.0.2.1,2001:db8::1"`, `"PROXY_CONFIG"`},
		{"", `prometheus: {socket_address: {address: "::", port_value: 15090`, "BootstrapExtension"},
		{"", `address: "istiod.istio-system.svc:15012"`, "require_all_before_ready"},
		{"CLUSTER_DOMAIN=corp", "~egress.svc.corp", ""},
		{"ISTIO_META_ENABLE_HBONE=true", "BootstrapExtension", ""},
		{"ISTIO_META_ENABLE_HBONE=true PEER_METADATA_DISCOVERY=false", `"METADATA_DISCOVERY": "false"`, "BootstrapExtension"},
		{"CLUSTER_ID=east", `"CLUSTER_ID": "east"`, "Kubernetes"},
		{`PROXY_CONFIG={"proxyMetadata":{"ISTIO_META_CLUSTER_ID":"west","CA_HEADER_X":"hush"}}`, `cluster_id: "west"`, "hush"},
		{`PROXY_CONFIG={"discovery_address":"plane.test:1"}`, `address: "plane.test:1"`, "istio-system"},
		{"CA_ADDR=ca.test:2 ISTIOD_SAN=other.test", `address: "ca.test:2"`, "server_name"},
		{"ISTIOD_SAN=other.test", `server_name: "other.test"`, ""},
		{`PROXY_CONFIG={"statusPort":9} ENVOY_STATUS_PORT=8 ENVOY_PROMETHEUS_PORT=7`, `"127.0.0.1", port_value: 9}`, "1502"},
		{`PROXY_CONFIG={"tracing":{"zipkin":{"address":"z.test:9411"}}}`, "collector_cluster: zipkin", ""},
		{`PROXY_CONFIG={"runtimeValues":{"a.b":"1"}}`, `"a.b": "1"`, ""},
		{`PROXY_CONFIG={"proxyStatsMatcher":{"inclusionRegexps":[".*retry.*"]}}`, `regex: ".*retry.*"`, ""},
		{`PROXY_CONFIG={"proxyStatsMatcher":{"inclusionPrefixes":["http.{pod_ip}_"]}}`, `prefix: "http.192.0.2.1_"`, ""},
		{`ISTIO_METAJSON_X={"TEAM":{"a":1}}`, `"TEAM": {"a":1}`, ""},
		{`ISTIO_METAJSON_LABELS={"istio-locality":"r.z"}`, `region: "r", zone: "z", sub_zone: ""`, ""},
		{"SENDLING_SDS_SOCKET=/run/sds.sock", "- name: sds-grpc", "certificate: identity"},
	} {
		got := compileGateway(t, tt.variables).Bootstrap
		if !strings.Contains(got, tt.has) || tt.lacks != "" && strings.Contains(got, tt.lacks) {
			t.Errorf("with %s, want %q and no %q:\n%s", tt.variables, tt.has, tt.lacks, got)
		}
	}
}

func TestProxyConfigHasThreeLayers(t *testing.T) {
	t.Chdir(t.TempDir())
	mount(t, meshConfigFile, "defaultConfig: {concurrency: 3, statusPort: 1, proxyHeaders: {server: {disabled: true}}}")
	mount(t, annotationsFile, `proxy.istio.io/config="statusPort: 3\ngatewayTopology: {numTrustedProxies: 2}\nproxyMetadata: {KEY: hush}"`)
	got := compileGateway(t, `PROXY_CONFIG={"statusPort":2,"proxyHeaders":{"requestId":{"disabled":true}}}`).Bootstrap
	const want = `{"concurrency":3,"gatewayTopology":{"numTrustedProxies":2},` +
		`"proxyHeaders":{"requestId":{"disabled":true},"server":{"disabled":true}},"proxyMetadata":{},"statusPort":3}`
	if !strings.Contains(got, want) || strings.Contains(got, "hush") {
		t.Error(got)
	}
}

func TestAMountedSocketTakesThePlaceOfTheCA(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, path := range []string{workloadSocketDirectory + "socket", credentialSocket} {
		mount(t, path+".keep", "")
		socket, err := net.Listen("unix", path)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = socket.Close() })
	}
	got := compileGateway(t, "").Bootstrap
	if !strings.Contains(got, workloadSocketDirectory) || !strings.Contains(got, `"credential": "true"`) ||
		strings.Contains(got, "istio_ca") || strings.Contains(got, "tls_certificate_sds_secret_configs") {
		t.Error(got)
	}
}

func TestAPodsShutdown(t *testing.T) {
	for variables, want := range map[string][2]time.Duration{
		"": {45 * time.Second, 10 * time.Second},
		`PROXY_CONFIG={"terminationDrainDuration":"60s"}`:                {65 * time.Second, 65 * time.Second},
		"EXIT_ON_ZERO_ACTIVE_CONNECTIONS=true MINIMUM_DRAIN_DURATION=1s": {46 * time.Second, 46 * time.Second},
	} {
		if plan := compileGateway(t, variables); [2]time.Duration{plan.DrainTime, plan.ShutdownGrace} != want {
			t.Errorf("with %q: %v and %v, want %v", variables, plan.DrainTime, plan.ShutdownGrace, want)
		}
	}
}

func TestAPodsMistakesAreAllNamed(t *testing.T) {
	t.Chdir(t.TempDir())
	mount(t, labelsFile, "app=bare")
	_, err := Compile(Host{Role: Waypoint, Environ: []string{
		"INSTANCE_IP=pod", "ISTIO_METAJSON_LABELS=[]", "OUTPUT_CERTS=/certs", "ENVOY_SECURE_METRICS_PORT=1", "CA_PROVIDER=Other",
		`PROXY_CONFIG={drainDuration: soon, proxyMetadata: {ISTIO_META_CERT_SIGNER: x},
			envoyAccessLogService: {address: "a:1", tls_settings: {mode: SIMPLE}}}`,
	}})
	for _, want := range []string{
		"POD_NAME: it is not set", "POD_NAMESPACE: ", "SERVICE_ACCOUNT: ", "INSTANCE_IP: this is not", "ISTIO_METAJSON_LABELS: ", "labels: line 1",
		"OUTPUT_CERTS: ", "ENVOY_SECURE_METRICS_PORT: ", "CA_PROVIDER: ", "drainDuration: ", "envoyAccessLogService: tlsSettings", "XDS_ROOT_CA: ",
		"ISTIO_META_CERT_SIGNER: ",
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q in: %v", want, err)
		}
	}
}

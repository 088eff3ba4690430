package health

import (
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

func TestProblems(t *testing.T) {
	http := func(fields string) string { return `http_health_check { path: "/" ` + fields + " }" }
	for config, want := range map[string]string{
		`tcp_health_check { send { text: "ping" } }`:                                                  "not hexadecimal",
		`tcp_health_check { receive { text: "abc" } }`:                                                "not hexadecimal",
		`tcp_health_check {} tls_options { alpn_protocols: "" }`:                                      "1 to 255 bytes",
		`http_health_check { path: "/a b" }`:                                                          "percent-encode",
		"grpc_health_check {}":                                                                        "speaks HTTP/2",
		http(`host: "a/b"`):                                                                           "cannot be the host",
		http(`send { binary: "a" }`):                                                                  "a GET request has no body",
		http("use_alpn_protocol: true"):                                                               "needs TLS",
		http("expected_statuses { start: 200 end: 200 }"):                                             "200 to 200 is not a range",
		http("expected_statuses { start: 99 end: 200 }"):                                              "99 to 200 is not a range",
		http("retriable_statuses { start: 500 end: 601 }"):                                            "500 to 601 is not a range",
		http(`request_headers_to_remove: ":path"`):                                                    "cannot be added or removed",
		http(`request_headers_to_add { header { key: "Host" } }`):                                     "cannot be added or removed",
		http(`receive { binary: "abc" } response_buffer_size { value: 2 }`):                           "only the first 2",
		http(`request_headers_to_add { header { key: "a" value: "b\r\nc: d" } }`):                     "line break",
		http(`request_headers_to_add { header { key: "a" } append {} append_action: ADD_IF_ABSENT }`): "both set",
	} {
		r := newRig(t)
		r.cluster.HTTP2 = false
		compiletest.WantProblem(t, r.compile(config).resource, want)
	}
	for override, want := range map[string]string{
		`hostname: "a b"`: "cannot be the host",
		`address { socket_address { address: "a.test" } }`: "not an IP address",
		`address { pipe { path: "/a" } } port_value: 1`:    "has no port",
	} {
		r := newRig(t)
		r.override(override)
		compiletest.WantProblem(t, r.resource, want)
	}
	r := newRig(t)
	Compile(r.resource.Scope(), []*corev3.HealthCheck{{}, {}}, r.cluster)
	compiletest.WantProblem(t, r.resource, "only one health check")
}

func TestWithoutChecksEveryEndpointIsHealthy(t *testing.T) {
	r := newRig(t)
	checker := Compile(r.resource.Scope(), nil, r.cluster)
	checker.SetInService(true)
	m, resp := checker.Watch(r.anyTarget()), message.NewResponse(503)
	resp.Header.Add(immediateFailHeader, "true")
	m.Inherit(nil)
	m.Inspect(resp)
	m.Stop()
	wantEqual(t, "state", m.State(), State{})
	wantEqual(t, "gates", len(r.resource.Gates()), 0)
}

func TestNamedCheckHasItsOwnStatistics(t *testing.T) {
	r := newRig(t).compile(`name: "port" tcp_health_check {}`)
	r.prober(r.target(listen(t).Addr()))()
	r.wantStats(map[string]int{"name.port.attempt": 1, "attempt": 0})
}

func TestTables(t *testing.T) {
	if _, err := support.NewChecker(support.CoreTables(), Tables()); err != nil {
		t.Error(err)
	}
}

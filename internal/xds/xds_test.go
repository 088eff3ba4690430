package xds_test

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

const plainSource = "api_config_source {" + sotwAPI + " } initial_fetch_timeout {}"

// fixture subscribes to the runtime layer "a", on a stream of its own.
type fixture struct {
	*consumer
	script xdstest.Script
}

func subscribe(t *testing.T, config string) *fixture {
	script := make(xdstest.Script)
	return &fixture{newRig(t, script, "").watch(config, xds.RuntimeType(), "a"), script}
}

func (f *fixture) accept(t *testing.T) (*xdstest.Stream, *discoveryv3.DiscoveryRequest) {
	stream := <-f.script
	return stream, stream.Recv(t)
}

func wantRequest(t *testing.T, req *discoveryv3.DiscoveryRequest, version, nonce, detail string) {
	t.Helper()
	if req.GetVersionInfo() != version || req.GetResponseNonce() != nonce || !slices.Equal(req.GetResourceNames(), []string{"a"}) ||
		req.GetTypeUrl() != "type.googleapis.com/envoy.service.runtime.v3.Runtime" {
		t.Errorf("request = %v, want version %q and nonce %q", req, version, nonce)
	}
	if got := req.GetErrorDetail(); (got == nil) != (detail == "") || got != nil && (got.GetCode() != 13 || !strings.Contains(got.GetMessage(), detail)) {
		t.Errorf("error_detail = %v, want %q", got, detail)
	}
}

func TestVersionsAndNonces(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := subscribe(t, plainSource)
		stream, first := f.accept(t)
		wantRequest(t, first, "", "", "")
		if got := stream.Request; got.Authority != "cp" || !strings.HasSuffix(got.Path, "/StreamRuntime") || !got.Header.Has("x-envoy-internal") {
			t.Errorf("call = %s%s with %v", got.Authority, got.Path, got.Header)
		}
		ack := stream.Push(t, "1", layer("other"), layer("a"))
		wantRequest(t, ack, "1", "nonce-1", "")
		if !slices.Contains(ack.GetNode().GetClientFeatures(), "xds.config.supports-resource-ttl") {
			t.Errorf("node = %v, want one that announces TTLs", ack.GetNode())
		}
		nack := stream.Push(t, "bad", layer("a"))
		wantRequest(t, nack, "1", "nonce-bad", "éé")
		if text := nack.GetErrorDetail().GetMessage(); len(text) > 4096 || !utf8.ValidString(text) {
			t.Errorf("detail has %d bytes, or is cut inside a character", len(text))
		}
		wantRequest(t, stream.Push(t, "2", &corev3.Node{}), "1", "nonce-2", "envoy.config.core.v3.Node")
		wantRequest(t, stream.Push(t, "3", layer("a"), layer("a")), "1", "nonce-3", "twice")
		wantRequest(t, stream.Push(t, "4"), "4", "nonce-4", "")
		stream.End()
		_, first = f.accept(t)
		wantRequest(t, first, "4", "", "")
		f.expect("apply 1 a", "rejected bad", "rejected 2", "rejected 3", "stalled", "stalled")
		f.wantCounts(map[string]uint64{"update_attempt": 7, "update_success": 2, "update_rejected": 3, "update_failure": 1})
	})
}

func TestARepeatedRejectionIsSlowedAndWarnedOfOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := subscribe(t, plainSource)
		stream, _ := f.accept(t)
		start := time.Now()
		for range 5 {
			stream.Push(t, "bad", layer("a"))
		}
		if took, warnings := time.Since(start), f.rig.log.Count("level=WARN"); took != 2*time.Second || warnings != 1 {
			t.Errorf("five rejections took %v and gave %d warnings, want 2s and 1", took, warnings)
		}
	})
}

func TestMetadataFromTheEnvironment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := subscribe(t, `api_config_source {api_type: GRPC grpc_services {envoy_grpc {cluster_name: "cp"}
			initial_metadata {key: "authorization" value: "100%% Bearer %ENVIRONMENT(XDS_TEST_TOKEN)%"}}}`)
		stream, _ := f.accept(t)
		if got := stream.Request.Header.Get("authorization"); got != "100% Bearer k3y" {
			t.Errorf("authorization = %q", got)
		}
	})
}

func TestCallOptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := subscribe(t, `api_config_source {api_type: GRPC set_node_on_first_message_only: true grpc_services {
			envoy_grpc {cluster_name: "cp" authority: "cp.test" skip_envoy_headers: true}
			initial_metadata {key: "X-Share" value: "5%%"} initial_metadata {key: "id-bin" value: "\001"}}}`)
		for range 2 {
			stream, first := f.accept(t)
			if ack := stream.Push(t, "1", layer("a")); first.GetNode().GetId() != "n" || ack.GetNode() != nil {
				t.Errorf("nodes = %v, %v; want one on each stream's first request alone", first.GetNode(), ack.GetNode())
			}
			req := stream.Request
			if req.Authority != "cp.test" || req.Header.Get("x-share") != "5%" || req.Header.Get("id-bin") != "AQ" || req.Header.Has("x-envoy-internal") {
				t.Errorf("call to %s with %v", req.Authority, req.Header)
			}
			stream.End()
		}
	})
}

func TestReconnectBackOff(t *testing.T) {
	tests := []struct {
		name, config string
		base, limit  time.Duration
	}{
		{"default", plainSource, 500 * time.Millisecond, 30 * time.Second},
		{"configured", `api_config_source {api_type: GRPC grpc_services {envoy_grpc {
			cluster_name: "cp" retry_policy {retry_back_off {base_interval {seconds: 10}}}}}}`, 10 * time.Second, 100 * time.Second},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := subscribe(t, tt.config)
				stream, _ := f.accept(t)
				reconnect := func() time.Duration {
					start := time.Now()
					stream.End()
					stream, _ = f.accept(t)
					return time.Since(start)
				}
				var longest time.Duration
				for i, bound := 0, tt.base; i < 100; i, bound = i+1, min(2*bound, tt.limit) {
					wait := reconnect()
					if longest = max(longest, wait); wait >= bound {
						t.Fatalf("wait %d = %v, want below %v", i, wait, bound)
					}
				}
				if longest < tt.limit/2 {
					t.Errorf("longest wait = %v: streams that deliver nothing must not reset the back-off", longest)
				}
				stream.Push(t, "1", layer("a"))
				if wait := reconnect(); wait >= tt.base {
					t.Errorf("wait after a delivery = %v, want below %v", wait, tt.base)
				}
			})
		})
	}
}

func TestTimeToLive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := subscribe(t, plainSource)
		stream, _ := f.accept(t)
		heartbeat := xdstest.WithTTL(t, "a", 10*time.Second, nil)
		stream.Push(t, "1", xdstest.WithTTL(t, "a", 10*time.Second, layer("a")))
		time.Sleep(9 * time.Second)
		wantRequest(t, stream.Push(t, "1", heartbeat), "1", "nonce-1", "")
		time.Sleep(9 * time.Second)
		f.expect("apply 1 a")

		wantRequest(t, stream.Push(t, "2", heartbeat), "1", "nonce-2", "no body")
		time.Sleep(time.Second)
		f.expect("rejected 2", "expired a")

		stream.Push(t, "1", heartbeat)
		f.expect("apply 1 a")

		// It expires with the server away too, and the next stream asks for it afresh.
		time.Sleep(10 * time.Second)
		f.expect("expired a")
		stream.End()
		stream, first := f.accept(t)
		wantRequest(t, first, "", "", "")

		stream.Push(t, "3", xdstest.WithTTL(t, "a", time.Second, layer("a")))
		stream.Push(t, "4", layer("a"))
		time.Sleep(time.Hour)
		f.expect("stalled", "apply 3 a", "apply 4 a")
	})
}

func TestRefusedSources(t *testing.T) {
	service := func(text string) string { return `api_config_source {api_type: GRPC grpc_services {` + text + `}}` }
	const target = `envoy_grpc {cluster_name: "cp"} `
	tests := []struct{ name, config, want string }{
		{"no node", plainSource, "add node: {id: NAME, cluster: GROUP}"},
		{"no source", ``, "path"},
		{"ADS without ads_config", `ads {}`, "add dynamic_resources.ads_config"},
		{"self", `self {}`, "self: this field is not supported; name the source"},
		{"collections", `api_config_source {api_type: AGGREGATED_GRPC}`, "AGGREGATED_GRPC is not supported"},
		{"no api_type", `api_config_source {}`, "GRPC"},
		{"gRPC with cluster_names", own(sotwAPI + ` cluster_names: "cp"`), "REST polling only"},
		{"REST without a delay", own(`api_type: REST cluster_names: "cp"`), "refresh_delay: REST polling needs a delay"},
		{"REST without a cluster", own(`api_type: REST`), "0 clusters are given"},
		{"REST with a service", own(restAPI + ` grpc_services {envoy_grpc {cluster_name: "cp"}}`), "uses no gRPC service"},
		{"no service", `api_config_source {api_type: GRPC}`, "0 services are given"},
		{"unknown cluster", service(`envoy_grpc {cluster_name: "nope"}`), `envoy_grpc.cluster_name: no cluster is named "nope"`},
		{"reserved metadata", service(target + `initial_metadata {key: "TE" value: "x"}`), "te cannot be metadata"},
		{"metadata from a request", service(target + `initial_metadata {key: "k" value: "%REQ(a)%"}`), "refers to a request"},
		{"metadata from both", service(target + `initial_metadata {key: "k" value: "%PROTOCOL%%ENVIRONMENT(A)%"}`), "refers to a request"},
		{"metadata from no variable", service(target + `initial_metadata {key: "k" value: "%ENVIRONMENT%"}`), "names no variable"},
		{"back-off upside down", service(`envoy_grpc {cluster_name: "cp"
			retry_policy {retry_back_off {base_interval {seconds: 2} max_interval {seconds: 1}}}}`), "shorter than base_interval"},
	}
	checker, err := support.NewChecker(support.CoreTables(), xds.Tables(), controlplane.Tables())
	if err != nil {
		t.Fatal(err)
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			resource, cfg := compiletest.NewResource(t), compiletest.Parse(t, new(corev3.ConfigSource), tt.config)
			checker.Check(resource.Scope(), cfg)
			calls := controlplane.NewDialer(controlplane.Options{Log: resource.Scope().Log(), Stats: new(stats.Store).Root(), Clusters: xdstest.Clusters{"cp": make(xdstest.Script)}})
			defer calls.Close()
			xds.NewClient(xds.Options{Calls: calls}).Compile(resource.Scope(), cfg)
			compiletest.WantProblem(t, resource, tt.want)
		})
	}
}

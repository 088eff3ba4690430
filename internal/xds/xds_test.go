package xds_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const plainSource = `api_config_source {api_type: GRPC grpc_services {envoy_grpc {cluster_name: "cp"}}}`

// fixture subscribes to the runtime layer "a", which shows that nothing here is tied to secrets.
type fixture struct {
	script xdstest.Script
	stats  stats.Store
	log    xdstest.Log

	mu     sync.Mutex
	events []string
}

func layer(name string) proto.Message { return &runtimev3.Runtime{Name: name} }

func subscribe(t *testing.T, config string) *fixture {
	f := &fixture{script: make(xdstest.Script)}
	client := xds.NewClient(xds.Options{Log: f.log.Logger(), Node: &corev3.Node{Id: "n", Cluster: "c"}, Clusters: xdstest.Clusters{"cp": f.script}})
	resource := compiletest.NewResource(t)
	source := client.Compile(resource.Scope(), compiletest.Parse(t, new(corev3.ConfigSource), config))
	compiletest.Start(t, resource)
	sub, _ := source.Subscribe(resource.Scope(), xds.Watch{
		Type: xds.Type{
			Prototype:    layer(""),
			Name:         func(msg proto.Message) string { return msg.(*runtimev3.Runtime).GetName() },
			StreamMethod: runtimev3.RuntimeDiscoveryService_StreamRuntime_FullMethodName,
		},
		Names: []string{"a"}, Consumer: f, Stats: f.stats.Root(),
	})
	var running sync.WaitGroup
	running.Go(func() { sub.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return f
}

func (f *fixture) record(event ...any) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, strings.TrimSpace(fmt.Sprintln(event...)))
}

func (f *fixture) Apply(version string, resources []xds.Resource) error {
	if version == "bad" {
		return errors.New("x" + strings.Repeat("é", 4096))
	}
	for _, resource := range resources {
		f.record("apply", version, resource.Message.(*runtimev3.Runtime).GetName())
	}
	return nil
}

func (f *fixture) Rejected(version string, _ error) { f.record("rejected", version) }
func (f *fixture) Expired(name string)              { f.record("expired", name) }
func (f *fixture) Stalled(error)                    { f.record("stalled") }

// expect checks the events since it was last called.
func (f *fixture) expect(t *testing.T, want ...string) {
	t.Helper()
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.events, want) {
		t.Errorf("events = %q, want %q", f.events, want)
	}
	f.events = nil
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
		f.expect(t, "apply 1 a", "rejected bad", "rejected 2", "rejected 3", "stalled", "stalled")
		for name, want := range map[string]uint64{"update_attempt": 7, "update_success": 2, "update_rejected": 3, "update_failure": 1} {
			if got := f.stats.Root().Counter(name).Value(); got != want {
				t.Errorf("%s = %d, want %d", name, got, want)
			}
		}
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
		if took, warnings := time.Since(start), f.log.Count("level=WARN"); took != 2*time.Second || warnings != 1 {
			t.Errorf("five rejections took %v and gave %d warnings, want 2s and 1", took, warnings)
		}
	})
}

func TestMetadataFromTheEnvironment(t *testing.T) {
	t.Setenv("XDS_TEST_TOKEN", "k3y\n")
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
		f.expect(t, "apply 1 a")

		wantRequest(t, stream.Push(t, "2", heartbeat), "1", "nonce-2", "no body")
		time.Sleep(time.Second)
		f.expect(t, "rejected 2", "expired a")

		stream.Push(t, "1", heartbeat)
		f.expect(t, "apply 1 a")

		// It expires with the server away too, and the next stream asks for it afresh.
		time.Sleep(10 * time.Second)
		f.expect(t, "expired a")
		stream.End()
		stream, first := f.accept(t)
		wantRequest(t, first, "", "", "")

		stream.Push(t, "3", xdstest.WithTTL(t, "a", time.Second, layer("a")))
		stream.Push(t, "4", layer("a"))
		time.Sleep(time.Hour)
		f.expect(t, "stalled", "apply 3 a", "apply 4 a")
	})
}

func TestRefusedSources(t *testing.T) {
	service := func(text string) string { return `api_config_source {api_type: GRPC grpc_services {` + text + `}}` }
	const target = `envoy_grpc {cluster_name: "cp"} `
	tests := []struct{ name, config, want string }{
		{"no node", plainSource, "add node: {id: NAME, cluster: GROUP}"},
		{"no source", ``, "path"},
		{"ADS", `ads {}`, "ads: this field is not supported; use api_config_source"},
		{"delta", `api_config_source {api_type: DELTA_GRPC}`, "DELTA_GRPC is not supported"},
		{"no api_type", `api_config_source {}`, "use GRPC"},
		{"no service", `api_config_source {api_type: GRPC}`, "0 services are given"},
		{"google_grpc", service(`google_grpc {target_uri: "x" stat_prefix: "x"}`), "define a cluster for the server"},
		{"unknown cluster", service(`envoy_grpc {cluster_name: "nope"}`), `envoy_grpc.cluster_name: no cluster is named "nope"`},
		{"reserved metadata", service(target + `initial_metadata {key: "TE" value: "x"}`), "te cannot be metadata"},
		{"metadata from a request", service(target + `initial_metadata {key: "k" value: "%REQ(a)%"}`), "refers to a request"},
		{"metadata from both", service(target + `initial_metadata {key: "k" value: "%PROTOCOL%%ENVIRONMENT(A)%"}`), "refers to a request"},
		{"metadata from no variable", service(target + `initial_metadata {key: "k" value: "%ENVIRONMENT%"}`), "names no variable"},
		{"back-off upside down", service(`envoy_grpc {cluster_name: "cp"
			retry_policy {retry_back_off {base_interval {seconds: 2} max_interval {seconds: 1}}}}`), "shorter than base_interval"},
	}
	checker, err := support.NewChecker(support.CoreTables(), xds.Tables())
	if err != nil {
		t.Fatal(err)
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			resource, cfg := compiletest.NewResource(t), compiletest.Parse(t, new(corev3.ConfigSource), tt.config)
			checker.Check(resource.Scope(), cfg)
			xds.NewClient(xds.Options{Clusters: xdstest.Clusters{"cp": make(xdstest.Script)}}).Compile(resource.Scope(), cfg)
			compiletest.WantProblem(t, resource, tt.want)
		})
	}
}

package follow_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/follow"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const deltaAPI = `api_type: DELTA_GRPC grpc_services {envoy_grpc {cluster_name: "cp"}}`

func vm() directory.Self { return directory.Self{Namespace: "amb", Name: "vm-0", ServiceAccount: "vm"} }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func parse[M proto.Message](t testing.TB, msg M, text string) M {
	t.Helper()
	must(t, prototext.Unmarshal([]byte(text), msg))
	return msg
}

type rig struct {
	*follow.Mesh
	t        *testing.T
	stats    stats.Store
	problems []*compile.Problem
}

// newRig follows the control plane cp, unless that gives problems.
func newRig(t *testing.T, cp message.Handler, source string, self directory.Self, onDemand bool) *rig {
	r := &rig{t: t}
	log, root := slog.New(slog.DiscardHandler), r.stats.Root()
	files := filewatch.New(log)
	calls := controlplane.NewDialer(controlplane.Options{Log: log, Stats: root, Clusters: xdstest.Clusters{"cp": cp}, Files: files})
	client := xds.NewClient(xds.Options{Log: log, Node: &corev3.Node{Id: "n", Cluster: "c"}, Stats: root, Files: files, Calls: calls})
	resource := compile.NewResource(compile.Env{Log: log}, "")
	t.Cleanup(func() {
		client.Close()
		client.Update(resource.Release)
		calls.Close()
		files.Close()
	})
	resolve := func(_ context.Context, host string) ([]netip.Addr, error) {
		if host != "api.example.com" {
			return nil, fmt.Errorf("no such host")
		}
		return []netip.Addr{netip.MustParseAddr("203.0.113.1")}, nil
	}
	client.Update(func() {
		client.UseADS(resource.Scope(), parse(t, new(corev3.ApiConfigSource), deltaAPI))
		r.Mesh = follow.Compile(resource.Scope(), follow.Options{
			Client: client, Source: parse(t, new(corev3.ConfigSource), source), OnDemand: onDemand, Stats: root,
			Directory: directory.Options{Self: self, Resolve: resolve, OwnPorts: []uint16{15001, 15006, 15008}},
		})
		if r.problems = resource.Problems(); len(r.problems) == 0 {
			must(t, resource.Start())
		}
	})
	client.Start()
	return r
}

func (r *rig) self() *directory.Workload {
	self, _ := r.Directory.Self()
	return self
}

// route describes the way to host:port.
func (r *rig) route(to string) string {
	i := strings.LastIndexByte(to, ':')
	var port uint16
	_, _ = fmt.Sscan(to[i+1:], &port)
	route, err := r.Directory.RouteHost(r.t.Context(), r.self(), strings.Trim(to[:i], "[]"), port)
	switch {
	case err != nil:
		return "error: " + err.Error()
	case !route.HBONE:
		return "plain " + route.NextHop.String()
	}
	return fmt.Sprintf("%v for %s as %s", route.NextHop, route.Authority, strings.TrimPrefix(strings.Join(route.Identities, " "), "spiffe://cluster.local/"))
}

func (r *rig) wantRoute(to, want string) {
	r.t.Helper()
	if got := r.route(to); got != want {
		r.t.Errorf("route to %s = %s\nwant %s", to, got, want)
	}
}

// peer is the server's end of a scripted stream.
type peer struct {
	*xdstest.Stream
	t *testing.T
	// requests are by type URL.
	requests map[string]chan *discoveryv3.DeltaDiscoveryRequest
}

func accept(t *testing.T, script xdstest.Script) *peer {
	p := &peer{<-script, t, map[string]chan *discoveryv3.DeltaDiscoveryRequest{
		workloadpb.AddressURL: make(chan *discoveryv3.DeltaDiscoveryRequest, 100), workloadpb.AuthorizationURL: make(chan *discoveryv3.DeltaDiscoveryRequest, 100),
	}}
	go func() {
		for {
			req := new(discoveryv3.DeltaDiscoveryRequest)
			if p.Read(req) != nil {
				return
			}
			p.requests[req.GetTypeUrl()] <- req
		}
	}()
	return p
}

// next returns the next request for addresses.
func (p *peer) next() *discoveryv3.DeltaDiscoveryRequest { return <-p.requests[workloadpb.AddressURL] }

// push returns the text of the client's NACK, or nothing for an ACK.
func (p *peer) push(resp *discoveryv3.DeltaDiscoveryResponse) string {
	must(p.t, p.Write(resp))
	for {
		if req := <-p.requests[resp.GetTypeUrl()]; req.GetResponseNonce() == resp.GetNonce() {
			return req.GetErrorDetail().GetMessage()
		}
	}
}

func (p *peer) pushGood(resp *discoveryv3.DeltaDiscoveryResponse) {
	p.t.Helper()
	if nack := p.push(resp); nack != "" {
		p.t.Fatalf("rejected: %s", nack)
	}
}

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// The replays run in network namespaces of their own, where the captures' ports are free
// and their addresses lead to the test's hosts or to nothing.

const replayWorkloadType = "type.googleapis.com/istio.workload.Workload"

func replayIdentity(namespace, account string) string {
	return "spiffe://cluster.local/ns/" + namespace + "/sa/" + account
}

// replayInOwnNetwork gives body the host that the test itself is on.
func replayInOwnNetwork(t *testing.T, body func(t *testing.T, home *netHost)) {
	replayCapture[replayObject](t, "gateway/node.json") // A skip within the namespace would count as a failure.
	inOwnNetwork(t, func(t *testing.T) {
		home := &netHost{t: t, namespace: must(openThreadNetwork())(t)}
		t.Cleanup(func() { _ = home.namespace.Close() })
		body(t, home)
	})
}

// replayNode is a proxy under a stand-in for pilot-agent, with go-control-plane for istiod.
type replayNode struct {
	*proxy
	t     *testing.T
	role  string
	plane *controlPlane
	agent *sdsServer
	// places has a mock's address for a captured one. Other names lead to a closed port.
	places    map[string]string
	workloads map[string]types.Resource
	pushes    int
}

// newReplayNode has the agent serve an identity in the mesh, and the mesh's CA for every file.
func newReplayNode(t *testing.T, role string, mesh *devca.CA, identity string) *replayNode {
	n := &replayNode{
		t: t, role: role, plane: startControlPlane(t), agent: startSDS(t),
		places: make(map[string]string), workloads: make(map[string]types.Resource),
	}
	n.agent.pushCertificate("default", must(mesh.Issue(devca.Subject{URIs: []string{identity}}))(t))
	n.agent.pushCertificate("file-cert:/etc/certs/client.pem~/etc/certs/client-key.pem", issue(t, mesh, "from-a-file"))
	for _, name := range []string{"ROOTCA", "file-root:system", "file-root:/etc/certs/ca.pem"} {
		n.agent.pushBundle(name, mesh)
	}
	for _, message := range replayDeltas(t, "waypoint/workload.json", &workloadpb.Workload{}) {
		n.workloads[message.(*workloadpb.Workload).GetUid()] = message
	}
	return n
}

// replayDeltas returns the resources of a recorded delta stream, from the bytes that were received.
func replayDeltas(t *testing.T, name string, kind proto.Message) (messages []proto.Message) {
	for _, exchange := range replayCapture[[]struct{ Raw map[string][]byte }](t, name) {
		for _, raw := range exchange.Raw {
			message := kind.ProtoReflect().New().Interface()
			if err := proto.Unmarshal(raw, message); err != nil {
				t.Fatal(err)
			}
			messages = append(messages, message)
		}
	}
	return messages
}

func replayMessage(t *testing.T, resource replayObject) proto.Message {
	t.Helper()
	var packed anypb.Any
	if err := protojson.Unmarshal(must(json.Marshal(resource))(t), &packed); err != nil {
		t.Fatal(err)
	}
	return must(packed.UnmarshalNew())(t)
}

// replaySnapshot adds Istio's workloads to the types that go-control-plane knows.
type replaySnapshot struct {
	*cache.Snapshot
	workloads map[string]types.Resource
}

func (s replaySnapshot) GetResources(typeURL string) map[string]types.Resource {
	if typeURL == replayWorkloadType {
		return s.workloads
	}
	return s.Snapshot.GetResources(typeURL)
}

func (s replaySnapshot) GetVersionMap(typeURL string) map[string]string {
	if typeURL != replayWorkloadType {
		return s.Snapshot.GetVersionMap(typeURL)
	}
	versions := make(map[string]string)
	for name := range s.workloads {
		versions[name] = "1"
	}
	return versions
}

// push serves the resources, with mocks for their addresses, and returns the version.
func (n *replayNode) push(resources []replayObject) string {
	t := n.t
	t.Helper()
	replayVisit(resources, "socket_address", func(address replayObject) {
		host := address["address"].(string)
		place, mocked := n.places[fmt.Sprint(host, ":", address["port_value"])]
		if _, err := netip.ParseAddr(host); !mocked && err == nil {
			return
		} else if !mocked {
			place = "127.0.0.1:1"
		}
		host, port, _ := net.SplitHostPort(place)
		address["address"], address["port_value"] = host, must(strconv.Atoi(port))(t)
	})
	byType := map[string][]types.Resource{ldsType: nil, cdsType: nil, rdsType: nil, edsType: nil, sdsType: nil}
	for _, resource := range resources {
		byType[replayTypeOf(resource)] = append(byType[replayTypeOf(resource)], replayMessage(t, resource))
	}
	n.pushes++
	version := strconv.Itoa(n.pushes)
	if err := n.plane.snapshots.SetSnapshot(t.Context(), "", replaySnapshot{must(cache.NewSnapshot(version, byType))(t), n.workloads}); err != nil {
		t.Fatal(err)
	}
	return version
}

// bootstrap is the agent's, with the stand-ins' sockets. api is DELTA_GRPC, as the agent has it, or GRPC.
func (n *replayNode) bootstrap(api string) string {
	return strings.NewReplacer(
		"./var/run/secrets/workload-spiffe-uds/socket", n.agent.socket, "./etc/istio/proxy/XDS", n.plane.address, "DELTA_GRPC", api,
	).Replace(string(must(json.Marshal(replayBootstrap(n.t, n.role)))(n.t)))
}

// replayAgentFlags are those of the agent's that bear on serving.
func replayAgentFlags() []string {
	return []string{"--drain-time-s", "45", "--drain-strategy", "immediate", "--file-flush-interval-msec", "10"}
}

// start runs the proxy on a host, and wants all that was pushed to be accepted and in hand.
func (n *replayNode) start(host *netHost, api string) {
	t := n.t
	t.Helper()
	t.Cleanup(func() {
		wantEqual(t, "what was NACKed", n.plane.rejections(), "")
		wantEqual(t, "what the agent had NACKed", n.agent.rejection.Load(), nil)
	})
	// The host is borrowed, so that the proxy ends with this test.
	n.proxy = (&netHost{t: t, namespace: host.namespace}).startProxy(n.bootstrap(api), replayAgentFlags()...)
	for _, typeURL := range []string{cdsType, edsType, ldsType} {
		n.plane.waitAck(typeURL, "1")
	}
	for line := range strings.Lines(n.stderr.String()) {
		// Only a bootstrap that was changed from the agent's delta xDS is told to change back.
		if strings.Contains(line, "warning") && !strings.Contains(line, "use api_type: DELTA_GRPC") || strings.Contains(line, "starting without") {
			t.Errorf("at the start: %s", line)
		}
	}
}

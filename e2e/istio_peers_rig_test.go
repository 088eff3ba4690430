package e2e

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

const (
	peersHeader   = "x-envoy-peer-metadata"
	peersIDHeader = "x-envoy-peer-metadata-id"
	peersALPN     = "istio-peer-exchange"
	peersMagic    = 0x3D230467

	peersNodeID = "router~127.0.0.1~gate-0.edge~edge.svc.cluster.local"
	peersNode   = `node: {id: "` + peersNodeID + `", cluster: gate.edge, locality: {region: r1, zone: z1}, metadata: {
		NAME: gate-0, NAMESPACE: edge, WORKLOAD_NAME: gate, CLUSTER_ID: one, NETWORK: near, SERVICE_ACCOUNT: unsent,
		OWNER: "kubernetes://apis/apps/v1/namespaces/edge/deployments/gate",
		LABELS: {app: gateapp, version: v1, role: door, unlisted: unsent, service.istio.io/canonical-name: gate, service.istio.io/canonical-revision: v1}}}`
	peersOwnBaggage = "k8s.deployment.name=gate,service.name=gate,app.name=gateapp,service.version=v1,k8s.namespace.name=edge," +
		"k8s.cluster.name=one,k8s.instance.name=gate-0,cloud.region=r1,cloud.availability_zone=z1"
	// peersNames logs the workloads of the client and of the upstream.
	peersNames = "%FILTER_STATE(downstream_peer_obj:FIELD:workload)%>%FILTER_STATE(upstream_peer_obj:FIELD:workload)%"
)

func peersBootstrap(listeners, clusters []string, fields ...string) string {
	return mapping(peersNode, "admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"static_resources: "+mapping("listeners: "+list(listeners...), "clusters: "+list(clusters...)), joinNonEmpty(fields))
}

// peersExtension is wrapped as istiod wraps it.
func peersExtension(typeName string, fields ...string) string {
	return mapping("name: "+typeName, "typed_config: "+mapping(`"@type": type.googleapis.com/udpa.type.v1.TypedStruct`,
		"type_url: type.googleapis.com/"+typeName, "value: "+mapping(fields...)))
}

// peersDiscovery is what pilot-agent's bootstrap has, with the cluster "istiod".
func peersDiscovery(api string) string {
	return "dynamic_resources: {ads_config: {api_type: " + api + ", grpc_services: [{envoy_grpc: {cluster_name: istiod}}]}}, " +
		"bootstrap_extensions: " + list(peersExtension("istio.workload.BootstrapExtension", "config_source: {ads: {}}"))
}

func peersIstiod(address string) string {
	return cluster{name: "istiod", endpoints: []string{address}, protocol: h2}.String()
}

func peersPutWorkload(plane *meshPlane, w *workloadpb.Workload) {
	const url = "type.googleapis.com/istio.workload.Workload"
	plane.update(func() {
		if plane.resources[url] == nil {
			plane.resources[url] = make(map[string]*discoveryv3.Resource)
		}
		plane.resources[url][w.GetUid()] = &discoveryv3.Resource{
			Name: w.GetUid(), Version: strconv.Itoa(plane.version), Resource: &anypb.Any{TypeUrl: url, Value: must(proto.Marshal(w))(plane.t)},
		}
	})
}

func peersLog(format string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(format+"\n")+"}"))
}

// peersWantLog compares what follows mark in the first line of the access log that has it.
func peersWantLog(t *testing.T, p *proxy, mark, want string) {
	t.Helper()
	_, got, _ := strings.Cut(strings.TrimSpace(p.stdout.waitLine(t, mark+" ")), mark+" ")
	wantEqual(t, "the log of "+mark, got, want)
}

// peersMetadata is how an Istio proxy describes itself.
func peersMetadata(workload string) map[string]any {
	return map[string]any{
		"NAME": workload + "-0", "NAMESPACE": "shop", "WORKLOAD_NAME": workload, "CLUSTER_ID": "two",
		"OWNER":  "kubernetes://apis/apps/v1/namespaces/shop/jobs/" + workload,
		"LABELS": map[string]any{"app": "a", "version": "v2", "service.istio.io/canonical-name": "s", "role": "buyer", "unlisted": "x"},
	}
}

func peersHeaderOf(t *testing.T, workload string) string {
	return base64.StdEncoding.EncodeToString(must(proto.Marshal(must(structpb.NewStruct(peersMetadata(workload)))(t)))(t))
}

func peersWantOurs(t *testing.T, metadata *structpb.Struct) {
	t.Helper()
	wantEqual(t, "our metadata", fmt.Sprint(metadata.AsMap()), "map[AVAILABILITY_ZONE:z1 CLUSTER_ID:one "+
		"LABELS:map[app:gateapp role:door service.istio.io/canonical-name:gate service.istio.io/canonical-revision:v1 version:v1] "+
		"NAME:gate-0 NAMESPACE:edge OWNER:kubernetes://apis/apps/v1/namespaces/edge/deployments/gate REGION:r1 WORKLOAD_NAME:gate]")
}

func peersWantOurHeader(t *testing.T, values []string) {
	t.Helper()
	var metadata structpb.Struct
	if len(values) != 1 || proto.Unmarshal(must(base64.StdEncoding.DecodeString(values[0]))(t), &metadata) != nil {
		t.Fatalf("%s is %q, want one Struct", peersHeader, values)
	}
	peersWantOurs(t, &metadata)
}

func peersFrame(length int, body []byte) string {
	return string(append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, peersMagic), uint32(length)), body...))
}

func peersPrefixOf(t *testing.T, workload string) string {
	fields := must(structpb.NewStruct(map[string]any{peersHeader: peersMetadata(workload), peersIDHeader: workload}))(t)
	body := must(proto.Marshal(must(anypb.New(fields))(t)))(t)
	return peersFrame(len(body), body)
}

func peersWantOurPrefix(t *testing.T, from io.Reader) {
	t.Helper()
	var head struct{ Magic, Length uint32 }
	if err := binary.Read(from, binary.BigEndian, &head); err != nil || head.Magic != peersMagic {
		t.Fatalf("the connection starts with %x, %v", head, err)
	}
	body := make([]byte, head.Length)
	must(io.ReadFull(from, body))(t)
	var packed anypb.Any
	var fields structpb.Struct
	if proto.Unmarshal(body, &packed) != nil || packed.UnmarshalTo(&fields) != nil {
		t.Fatalf("the prefix holds no Struct: %q", body)
	}
	wantEqual(t, "our id", fields.GetFields()[peersIDHeader].GetStringValue(), peersNodeID)
	peersWantOurs(t, fields.GetFields()[peersHeader].GetStructValue())
}

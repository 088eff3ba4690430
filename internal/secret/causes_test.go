package secret

import (
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

func TestLikelyCausesFitTheName(t *testing.T) {
	bare := &corev3.Node{Id: "router~10.0.0.1~gateway-0.egress~egress.svc.cluster.local"}
	full := &corev3.Node{Id: bare.GetId(), Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{
		"SERVICE_ACCOUNT": structpb.NewStringValue("gateway"), "CLUSTER_ID": structpb.NewStringValue("east"),
	}}}
	for _, tt := range []struct {
		node         *corev3.Node
		name         string
		isBundle     bool
		want, absent string
	}{
		{full, "kubernetes://api", false, `namespace "egress" has no Secret "api" with the keys tls.crt`, "-cacert"},
		{full, "kubernetes://api", false, `service account "gateway" may not list Secrets`, "has no CLUSTER_ID"},
		{full, "kubernetes://api", false, `CLUSTER_ID, "east"`, "own namespace"},
		{bare, "kubernetes://api", false, "has no CLUSTER_ID", "knows no cluster"},
		{full, "kubernetes://ca", true, `refer to "ca-cacert"`, "tls.key"},
		{full, "kubernetes://ca-cacert", true, `no Secret "ca-cacert" or "ca"`, "may not list"},
		{full, "kubernetes://api-cacert", false, "rename the Secret", "may not list"},
		{full, "kubernetes://shop/api", false, `only Secrets in the proxy's own namespace, "egress"`, "may not list"},
		{full, "kubernetes-gateway://shop/api", false, "ReferenceGrant", "own namespace"},
		{full, "configmap://shop/ca-cacert", true, `namespace "shop" has no ConfigMap "ca"`, "Secret"},
		{full, "invalid://", true, "found the reference invalid", "CLUSTER_ID"},
		{full, "file-cert:/c.pem~/k.pem", false, "/c.pem or /k.pem is missing", "CLUSTER_ID"},
		{full, "file-root:system", true, "the system's CA bundle", "CLUSTER_ID"},
		{full, "ROOTCA", true, "the agent has no certificate", "CLUSTER_ID"},
		{&corev3.Node{Id: "spire"}, "default", false, "", "agent"},
		{full, "kubernetes", false, "", "CLUSTER_ID"},
	} {
		got := strings.Join(likelyCauses(tt.node, tt.name, tt.isBundle), "\n")
		if !strings.Contains(got, tt.want) || strings.Contains(got, tt.absent) {
			t.Errorf("%s: want %q and not %q in:\n%s", tt.name, tt.want, tt.absent, got)
		}
	}
}

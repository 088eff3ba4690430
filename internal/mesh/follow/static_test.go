package follow_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/follow"
)

const staticMesh = `
workloads:
- {uid: vm, name: vm-0, namespace: amb, serviceAccount: vm, workloadIps: [10.2.0.5], services: {}}
- uid: peer
  namespace: amb
  protocol: HBONE
  workloadIps: [10.2.0.6]
  services: {amb/s: {80: 81}}
services:
- {name: s, namespace: amb, hostname: s, vips: [/10.96.0.1], ports: {80: 0, 15008: 15008}}
- {namespace: amb, hostname: r, cidrVips: [/192.0.2.0/24], waypoint: {destination: amb/s, hboneMtlsPort: 15008}}
policies:
- {name: strict, namespace: amb, scope: Namespace, action: Deny, rules: [[[{notPrincipals: [{Presence: []}], sourceIps: [10.0.0.0/8]}]]]}
`

func newStaticRig(t *testing.T, text string) *rig {
	r, resource := &rig{t: t}, compile.NewResource(compile.Env{}, "")
	t.Cleanup(resource.Release)
	r.Mesh = follow.Compile(resource.Scope(), follow.Options{Static: []byte(text), Directory: directory.Options{Self: vm()}, Stats: r.stats.Root()})
	r.problems = resource.Problems()
	return r
}

func TestStaticMesh(t *testing.T) {
	r := newStaticRig(t, staticMesh)
	if len(r.problems) > 0 || !r.Gates()[0].IsOpen() || !r.Gates()[1].IsOpen() {
		t.Fatal(r.problems, r.Gates())
	}
	r.wantRoute("10.96.0.1:80", toPeer)
	r.wantRoute("192.0.2.1:5", "10.2.0.6:15008 for 192.0.2.1:5 as ns/amb/sa/default")
	conn := plaintext()
	refused := r.Policies.Check(conn)
	conn.Identity = "spiffe://cluster.local/ns/amb/sa/default"
	if refused.Policy != "amb/strict" || !r.Policies.Check(conn).Allowed {
		t.Errorf("plaintext: %v; with an identity: %v", refused, r.Policies.Check(conn))
	}
	for _, c := range [][3]string{
		{"HBONE", "hbone", `protocol is "hbone"`}, {"sourceIps", "sourceIPs", "sourceIPs not found"}, {"10.2.0.6", "10.2.6", "not an IP address"},
		{staticMesh, "# cut off\n", "it is empty"}, {"uid: peer", "uid: “peer”", "curly quotes"},
		{"uid: peer", "uid: vm", "given twice"}, {"policies:", "---\npolicies:", "a second YAML document"}, {"action: Deny, ", "", "lacks a scope or an action"},
	} {
		if got := fmt.Sprint(newStaticRig(t, strings.Replace(staticMesh, c[0], c[1], 1)).problems); !strings.Contains(got, c[2]) {
			t.Errorf("with %q: problems = %s", c[1], got)
		}
	}
}

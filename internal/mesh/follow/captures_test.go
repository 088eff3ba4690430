package follow_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/policy"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// The expected values in this file follow from objects.yaml, beside the captures.
const captures = "../../../../shared/istio/captures/ztunnel/"

type capturedRequest struct {
	Subscribe   []string          `json:"resource_names_subscribe"`
	Unsubscribe []string          `json:"resource_names_unsubscribe"`
	Versions    map[string]string `json:"initial_resource_versions"`
}

// readCapture rebuilds each response from the bytes that istiod sent.
func readCapture(t *testing.T, name string) (requests []capturedRequest, responses []*discoveryv3.DeltaDiscoveryResponse) {
	data, err := os.ReadFile(captures + name + ".json")
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("the captures of istiod are absent: %v", err)
	}
	must(t, err)
	var events []struct {
		Request  *capturedRequest
		Raw      map[string][]byte
		Response struct {
			TypeURL   string   `json:"type_url"`
			Removed   []string `json:"removed_resources"`
			Resources []struct {
				Name, Version string
				Aliases       []string
			}
		}
	}
	must(t, json.Unmarshal(data, &events))
	for i, event := range events {
		if event.Request != nil {
			requests = append(requests, *event.Request)
			continue
		}
		resp := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: event.Response.TypeURL, Nonce: fmt.Sprint(name, i), RemovedResources: event.Response.Removed}
		for _, r := range event.Response.Resources {
			packed := &anypb.Any{TypeUrl: resp.GetTypeUrl(), Value: event.Raw[r.Name]}
			resp.Resources = append(resp.Resources, &discoveryv3.Resource{Name: r.Name, Version: r.Version, Aliases: r.Aliases, Resource: packed})
		}
		responses = append(responses, resp)
	}
	return requests, responses
}

// withCapturedMesh runs a test as one workload of the captured mesh.
func withCapturedMesh(t *testing.T, self directory.Self, test func(r *rig, p *peer, script xdstest.Script)) {
	_, addresses := readCapture(t, "address")
	_, policies := readCapture(t, "authorization")
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		r := newRig(t, script, "ads {}", self, false)
		p := accept(t, script)
		if req := p.next(); len(req.GetResourceNamesSubscribe()) > 0 {
			t.Errorf("a wildcard began with %v", req)
		}
		p.pushGood(addresses[0])
		if gates := r.Gates(); !gates[0].IsOpen() || gates[1].IsSettled() {
			t.Errorf("gates with addresses alone: %v", gates)
		}
		p.pushGood(policies[0])
		test(r, p, script)
	})
}

const (
	toEcho      = "10.1.0.30:15008 for 10.1.0.30:8080 as ns/amb/sa/echo"
	toWeb       = "10.1.0.20:15008 for 10.1.0.20:9000 as ns/app/sa/web"
	viaWaypoint = "10.1.0.40:15008 for %s as ns/amb/sa/waypoint"
)

func TestCapturedRoutes(t *testing.T) {
	withCapturedMesh(t, vm(), func(r *rig, _ *peer, _ xdstest.Script) {
		for to, want := range map[string]string{
			"10.96.1.30:80":                  toEcho,
			"10.1.0.30:8080":                 toEcho,
			"echo:80":                        toEcho,
			"Echo.amb.svc.cluster.local.:80": toEcho,
			"web.app:9000":                   toWeb,
			"10.96.1.50:80":                  "10.2.0.5:15008 for 10.2.0.5:8080 as ns/amb/sa/vm",
			"10.96.1.31:9000":                fmt.Sprintf(viaWaypoint, "10.96.1.31:9000"),
			"10.1.0.31:8080":                 fmt.Sprintf(viaWaypoint, "10.1.0.31:8080"),
			"198.51.100.7:5432":              "10.1.0.41:15008 for 198.51.100.7:5432 as ns/amb/sa/sandwich",
			"10.1.0.10:8080":                 "plain 10.1.0.10:8080",
			"api.example.com:80":             "plain 203.0.113.1:443",
			"203.0.113.9:443":                "plain 203.0.113.9:443",
			"10.96.1.30:81":                  "error: service amb/echo.amb.svc.cluster.local has no port 81",
		} {
			r.wantRoute(to, want)
		}
		if got := r.route("saas.example.com:80"); !strings.HasPrefix(got, "10.1.0.40:15008 for 240.240.") {
			r.t.Errorf("route to a ServiceEntry behind the waypoint = %s", got)
		}
		if source := r.Directory.Source(r.t.Context(), r.self(), netip.MustParseAddr("::ffff:10.1.0.20")); source.CanonicalName != "web" || source.CanonicalRevision != "v1" {
			r.t.Errorf("source = %+v", source)
		}
		dump, err := json.Marshal(r.Dump())
		must(r.t, err)
		for _, want := range []string{
			`{"workloads":[{"workloadIps":["10.1.0.30"],"protocol":"HBONE"`, `"vips":["/10.96.1.30"],"ports":{"80":8080},"endpoints":{"Kubernetes//Pod/amb/echo-0"`,
			`"waypoint":{"destination":"amb/waypoint.amb.svc.cluster.local","hboneMtlsPort":15008}`, `"action":"Deny","rules":[[[{"notPrincipals":[{"Presence":[]}]}]]]`,
		} {
			if !strings.Contains(string(dump), want) {
				r.t.Errorf("the dump lacks %s", want)
			}
		}
		if root := r.stats.Root(); root.Gauge("workloads").Value()+root.Gauge("services").Value() != 26 || root.Gauge("policies").Value() != 9 {
			r.t.Error("the gauges do not show 26 addresses and 9 policies")
		}
	})
}

func TestCapturedVerdicts(t *testing.T) {
	const strict = "istio-system/istio_converted_static_strict"
	echo := directory.Self{Namespace: "amb", Name: "echo-0", ServiceAccount: "echo", Node: "node1"}
	web := directory.Self{Namespace: "app", Name: "web-0", ServiceAccount: "web"}
	reviews := directory.Self{Namespace: "amb", Name: "reviews-0", ServiceAccount: "reviews"}
	for _, c := range []struct {
		self            directory.Self
		account, source string
		port            uint16
		reason          policy.Reason
		policy, dryRun  string
	}{
		{vm(), "amb/sa/echo", "10.1.0.30", 8080, policy.AllowMatched, "amb/vm-allow", "amb/vm-allow"},
		{vm(), "egress/sa/any", "10.1.0.10", 8080, policy.AllowMatched, "amb/vm-allow", "amb/vm-allow"},
		{vm(), "other/sa/waypoint", "10.1.0.40", 8080, policy.AllowMatched, "amb/vm-allow", "amb/vm-allow"},
		{vm(), "app/sa/web", "192.0.2.1", 8080, policy.AllowMatched, "amb/vm-allow", "amb/vm-allow"},
		{vm(), "amb/sa/reviews", "10.1.0.31", 8080, policy.NoAllowMatched, "", ""},
		{vm(), "amb/sa/echo", "192.0.2.1", 9000, policy.NoAllowMatched, "", ""},
		{vm(), "app/sa/web", "2001:db8::1", 9000, policy.DenyMatched, "amb/deny-range", "amb/deny-range"},
		{vm(), "", "10.1.0.30", 8080, policy.DenyMatched, strict, strict},
		{echo, "amb/sa/vm", "10.2.0.5", 8080, policy.NoAllowMatched, "", ""},
		{echo, "", "10.2.0.5", 9090, policy.DenyMatched, "amb/echo-l7-deny", "amb/echo-l7-deny"},
		{echo, "", "10.2.0.5", 8080, policy.DenyMatched, "amb/converted_peer_authentication_echo", "amb/converted_peer_authentication_echo"},
		{web, "amb/sa/vm", "192.0.2.1", 23, policy.AllowMatched, "app/web", "istio-system/trial"},
		{web, "app/sa/web", "10.1.0.20", 8080, policy.NoAllowMatched, "", ""},
		{reviews, "app/sa/web", "10.1.0.20", 8080, policy.NoAllowPolicy, "", ""},
	} {
		withCapturedMesh(t, c.self, func(r *rig, _ *peer, _ xdstest.Script) {
			conn := policy.Connection{Source: netip.MustParseAddr(c.source), Destination: netip.AddrPortFrom(r.self().Addresses[0], c.port)}
			if c.account != "" {
				conn.Identity = "spiffe://cluster.local/ns/" + c.account
			}
			allowed := c.reason == policy.AllowMatched || c.reason == policy.NoAllowPolicy
			if v := r.Policies.Check(conn); v.Decision != (policy.Decision{Allowed: allowed, Reason: c.reason, Policy: c.policy}) || v.DryRun.Policy != c.dryRun {
				r.t.Errorf("%+v: got %v, and in a dry run %v", c, v.Decision, v.DryRun)
			}
		})
	}
}

func TestCapturedInbound(t *testing.T) {
	for name, cases := range map[string]map[string]string{
		"vm": {
			"10.2.0.5:8080": "10.2.0.5:8080", "vm.amb.svc.cluster.local:80": "10.2.0.5:8080", "10.96.1.50:80": "400", "10.2.0.5": "400", ":80": "400",
			"vm.amb.svc.cluster.local:81": "503", "nothing.example.com:80": "503", "10.2.0.5:15008": "503",
		},
		"waypoint": {"10.96.1.31:80": "10.1.0.40:80", "10.1.0.31:8080": "10.1.0.40:8080", "10.96.1.30:80": "400"},
		"sandwich": {"198.51.100.7:5432": "10.1.0.41:15088 PROXY 198.51.100.7:5432", "echo.amb.svc.cluster.local:80": "10.1.0.41:15088 PROXY 10.96.1.30:80"},
	} {
		withCapturedMesh(t, directory.Self{Namespace: "amb", Name: name + "-0", ServiceAccount: name}, func(r *rig, _ *peer, _ xdstest.Script) {
			for authority, want := range cases {
				target, refusal := r.Directory.Inbound(r.t.Context(), r.self(), r.self().Addresses[0], authority)
				got := target.Address.String()
				if refusal != nil {
					got = fmt.Sprint(refusal.Status)
				} else if target.ProxyDestination.IsValid() {
					got += " PROXY " + target.ProxyDestination.String()
				}
				if got != want {
					r.t.Errorf("%s at %s = %s, want %s", authority, name, got, want)
				}
			}
			if s := r.Directory.ServiceOf(r.self(), 8080, ""); (s != nil && s.Name == "vm") != (name == "vm") {
				r.t.Errorf("service of port 8080 at %s = %v", name, s)
			}
		})
	}
}

func TestCapturedReconnectAndUpdates(t *testing.T) {
	resumed, updates := readCapture(t, "address-updates")
	_, reconnect := readCapture(t, "address-reconnect")
	withCapturedMesh(t, vm(), func(r *rig, p *peer, script xdstest.Script) {
		p.pushGood(response(r.t, `workload {uid: "Kubernetes//Pod/amb/gone-0" addresses: "\x0a\x01\x00\x63" tunnel_protocol: HBONE namespace: "amb"}`))
		r.wantRoute("10.1.0.99:80", "10.1.0.99:15008 for 10.1.0.99:80 as ns/amb/sa/default")
		p.End()
		p = accept(r.t, script)
		p.next()
		p.pushGood(reconnect[0])
		if got := r.route("10.1.0.99:80"); !strings.Contains(got, "was an HBONE workload's") {
			r.t.Errorf("route to the workload that is gone = %s", got)
		}
		r.wantRoute("10.96.1.30:80", toEcho)

		p.End()
		p = accept(r.t, script)
		if got := p.next().GetInitialResourceVersions(); !maps.Equal(got, resumed[0].Versions) {
			r.t.Errorf("resumed with %v, want %v", got, resumed[0].Versions)
		}
		for _, resp := range updates {
			p.pushGood(resp)
		}
		r.wantRoute("10.96.1.30:80", "error: service amb/echo.amb.svc.cluster.local, port 80: "+directory.ErrNoEndpoint.Error())
		r.wantRoute("10.1.0.30:8080", toEcho)
		r.wantRoute("198.51.100.7:5432", "plain 198.51.100.7:5432")
	})
}

func TestCapturedOnDemand(t *testing.T) {
	requests, responses := readCapture(t, "address-on-demand")
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		r := newRig(t, script, "ads {}", directory.Self{Namespace: "amb", Name: "me", ServiceAccount: "default", Node: "n"}, true)
		p := accept(t, script)
		expect := func(subscribe, unsubscribe []string) {
			t.Helper()
			if req := p.next(); !slices.Equal(req.GetResourceNamesSubscribe(), subscribe) || !slices.Equal(req.GetResourceNamesUnsubscribe(), unsubscribe) {
				t.Fatalf("request = %v, want +%q -%q", req, subscribe, unsubscribe)
			}
		}
		expect(requests[0].Subscribe, requests[0].Unsubscribe)
		p.pushGood(responses[0])
		p.pushGood(response(t, `workload {uid: "me" name: "me" namespace: "amb" node: "n"}`))
		for i, c := range []struct{ to, want string }{
			{"10.96.1.30:80", toEcho},
			{"10.1.0.20:9000", toWeb},
			{"waypoint.amb.svc.cluster.local:15008", "plain 10.1.0.40:15008"},
			{"203.0.113.9:443", "plain 203.0.113.9:443"},
		} {
			for range 3 {
				go r.wantRoute(c.to, c.want)
			}
			synctest.Wait()
			expect(requests[i+1].Subscribe, nil)
			p.pushGood(responses[i+1])
			synctest.Wait()
		}
		if n := r.stats.Root().Sub("on_demand").Counter("lookups").Value(); n != 4 {
			t.Errorf("%d look-ups for 4 names", n)
		}
		// What is held needs no answer. A miss is asked about again, and silence is no miss.
		r.wantRoute("10.1.0.30:8080", toEcho)
		r.wantRoute("203.0.113.9:443", "error: cannot tell what /203.0.113.9 is: the control plane did not answer within 5s")
		p.End()
		req := accept(t, script).next()
		want := []string{"*", "/10.1.0.20", "/10.96.1.30", "amb/waypoint.amb.svc.cluster.local"}
		if !slices.Equal(req.GetResourceNamesSubscribe(), want) || len(req.GetInitialResourceVersions()) != 6 || req.GetTypeUrl() != workloadpb.AddressURL {
			t.Errorf("reconnected with %v", req)
		}
	})
}

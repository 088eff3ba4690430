package follow_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/policy"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

const (
	ownWorkload  = `workload {uid: "vm" name: "vm-0" namespace: "amb" service_account: "vm" addresses: "\x0a\x02\x00\x05"}`
	peerWorkload = `workload {uid: "peer" namespace: "amb" addresses: "\x0a\x02\x00\x06" tunnel_protocol: HBONE services {key: "amb/s" value {}}}`
	peerService  = `service {namespace: "amb" hostname: "s" addresses {address: "\x0a\x60\x00\x01"} ports {service_port: 80 target_port: 81}}`
	toPeer       = "10.2.0.6:15008 for 10.2.0.6:81 as ns/amb/sa/default"
)

func response(t testing.TB, addresses ...string) *discoveryv3.DeltaDiscoveryResponse {
	resp := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: workloadpb.AddressURL, Nonce: fmt.Sprint(addresses)}
	for _, text := range addresses {
		address := parse(t, new(workloadpb.Address), text)
		value, err := proto.Marshal(address)
		must(t, err)
		resp.Resources = append(resp.Resources, rawResource(workloadpb.AddressURL, address.ResourceName(), value))
	}
	return resp
}

func rawResource(url, name string, value []byte) *discoveryv3.Resource {
	return &discoveryv3.Resource{Name: name, Version: "1", Resource: &anypb.Any{TypeUrl: url, Value: value}}
}

func plaintext() policy.Connection {
	return policy.Connection{Source: netip.MustParseAddr("10.2.0.6"), Destination: netip.MustParseAddrPort("10.2.0.5:80")}
}

func TestBadResourcesAreRejectedAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		r := newRig(t, script, "ads {}", vm(), false)
		p := accept(t, script)
		p.next()
		resp := response(t, ownWorkload, peerWorkload, peerService, `workload {uid: "twice"}`, `workload {uid: "twice"}`,
			`workload {uid: "legacy" addresses: "\x0a\x02\x00\x07" tunnel_protocol: LEGACY_ISTIO_MTLS}`)
		resp.Resources = append(resp.Resources, rawResource(workloadpb.AddressURL, "torn", []byte{0x0a, 0x7f}), rawResource("other", "stray", []byte{1}))
		nack := p.push(resp)
		for _, want := range []string{`"legacy": tunnel_protocol LEGACY_ISTIO_MTLS is not supported`, `"torn": it is not a valid`, `"twice": it is given twice`, `"stray": its type is "other"`} {
			if !strings.Contains(nack, want) {
				t.Errorf("NACK %q lacks %q", nack, want)
			}
		}
		r.wantRoute("10.96.0.1:80", toPeer)
		if got := r.route("10.2.0.7:80"); !strings.Contains(got, "may not take plaintext") || !r.Gates()[0].IsOpen() {
			t.Errorf("route to a rejected workload = %s; gate: %v", got, r.Gates()[0])
		}
		if v := r.Policies.Check(plaintext()); v.Reason != policy.PoliciesUnknown {
			t.Errorf("before any policy: %v", v)
		}
		url := workloadpb.AuthorizationURL
		nack = p.push(&discoveryv3.DeltaDiscoveryResponse{TypeUrl: url, Nonce: "1", Resources: []*discoveryv3.Resource{rawResource(url, "a/torn", []byte{0x0a, 0x7f})}})
		if v := r.Policies.Check(plaintext()); nack == "" || v.Allowed || v.Policy != "a/torn" {
			t.Errorf("with a policy that cannot be read: %v, NACK %q", v, nack)
		}
		p.pushGood(&discoveryv3.DeltaDiscoveryResponse{TypeUrl: url, Nonce: "2", RemovedResources: []string{"a/torn"}})
		if v := r.Policies.Check(plaintext()); !v.Allowed {
			t.Errorf("after its removal: %v", v)
		}
	})
}

func TestUnfitSourcesAreRefused(t *testing.T) {
	for source, want := range map[string]string{
		`api_config_source {api_type: GRPC grpc_services {envoy_grpc {cluster_name: "cp"}}}`: "only the delta protocol",
		`path: "absent.yaml"`: "only the delta protocol",
		``:                    "no source is given",
	} {
		if got := fmt.Sprint(newRig(t, make(xdstest.Script), source, vm(), false).problems); !strings.Contains(got, want) {
			t.Errorf("%s: problems = %s", source, got)
		}
	}
	if got := fmt.Sprint(newRig(t, make(xdstest.Script), "ads {}", vm(), true).problems); !strings.Contains(got, "never send our own workload") {
		t.Errorf("on demand without an address: problems = %s", got)
	}
}

type grpcCluster struct {
	address string
	conns   sync.WaitGroup
}

func (c *grpcCluster) RoundTrip(req *message.Request) (*message.Response, error) {
	return xdstest.RoundTrip(c.address, req, &c.conns)
}

func TestAgainstAGRPCServer(t *testing.T) {
	for name, source := range map[string]string{"wildcard": "api_config_source {" + deltaAPI + "}", "on demand": "ads {}"} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			must(t, err)
			cp, server, cluster := new(xdstest.Mesh), grpc.NewServer(), &grpcCluster{address: listener.Addr().String()}
			discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, cp)
			cluster.conns.Go(func() { _ = server.Serve(listener) })
			t.Cleanup(func() { server.Stop(); cluster.conns.Wait() })
			address := func(text string) *workloadpb.Address { return parse(t, new(workloadpb.Address), text) }
			cp.SetAddresses(address(ownWorkload))
			self := vm()
			self.Addresses = []netip.Addr{netip.MustParseAddr("10.2.0.5")}
			r := newRig(t, cluster, source, self, name == "on demand")
			xdstest.Eventually(t, "our workload and the policies", func() bool { return r.self() != nil && r.Gates()[1].IsOpen() })

			r.wantRoute("10.96.0.1:80", "plain 10.96.0.1:80")
			cp.SetAddresses(address(peerWorkload), address(peerService))
			xdstest.Eventually(t, "the new service", func() bool { return r.route("10.96.0.1:80") == toPeer })
			cp.Remove(workloadpb.AddressURL, "amb/s")
			xdstest.Eventually(t, "its removal", func() bool { return r.route("10.96.0.1:80") == "plain 10.96.0.1:80" })
			cp.SetAddresses(address(peerService))
			xdstest.Eventually(t, "its return", func() bool { return r.route("s:80") == toPeer })

			cut := make(chan policy.Verdict, 1)
			if v, _ := r.Policies.Admit(plaintext(), func(v policy.Verdict) { cut <- v }); !v.Allowed {
				t.Fatal(v)
			}
			cp.SetPolicies(parse(t, new(workloadpb.Authorization), `namespace: "amb" name: "none" scope: NAMESPACE`))
			if v := <-cut; v.Reason != policy.NoAllowMatched || len(cp.Rejections()) > 0 {
				t.Errorf("cut for %v; rejections: %q", v, cp.Rejections())
			}
		})
	}
}

// FuzzResources checks that no bytes crash a reader, get plaintext to an HBONE peer, or leave anything behind.
func FuzzResources(f *testing.F) {
	rule, err := proto.Marshal(parse(f, new(workloadpb.Authorization), `action: DENY groups {rules {matches {source_ips {address: "abcd" length: 8} principals {prefix: "a"}}}}`))
	must(f, err)
	seeds := response(f, peerWorkload, peerService).GetResources()
	f.Add(seeds[0].GetResource().GetValue(), seeds[1].GetResource().GetValue(), rule)
	own := parse(f, new(workloadpb.Address), ownWorkload)
	f.Fuzz(func(t *testing.T, first, second, rule []byte) {
		d := directory.New(directory.Options{Self: vm()})
		d.Apply([]directory.Change{{Name: "vm", Address: own}}, nil)
		self, _ := d.Self()
		names := []string{"vm"}
		for _, raw := range [][]byte{first, second} {
			address := new(workloadpb.Address)
			err := proto.Unmarshal(raw, address)
			names = append(names, address.ResourceName())
			d.Apply([]directory.Change{{Name: address.ResourceName(), Address: address, Err: err}}, nil)
		}
		for _, host := range []string{"10.96.0.1", "10.2.0.6", "s"} {
			route, err := d.RouteHost(t.Context(), self, host, 80)
			if err == nil && !route.HBONE && route.Workload != nil && route.Workload.HBONE {
				t.Errorf("plaintext to %+v", route.Workload)
			}
			d.Inbound(t.Context(), self, self.Addresses[0], host+":80")
			d.LookupHost(self, host)
		}
		_, err := json.Marshal(d.Dump())
		must(t, err)
		d.Apply(nil, names)
		if route, err := d.RouteHost(t.Context(), self, "10.2.0.6", 80); err != nil && !errors.Is(err, directory.ErrNoEndpoint) || route.Workload != nil || route.Service != nil {
			t.Errorf("after removing everything: %+v, %v", route, err)
		}

		engine, authorization := policy.New(), new(workloadpb.Authorization)
		defer engine.Close()
		engine.SetWorkload(&policy.Workload{Policies: []string{"p"}})
		err = proto.Unmarshal(rule, authorization)
		engine.Apply([]policy.Change{{Name: "p", Authorization: authorization, Err: err}}, nil)
		if v := engine.Check(plaintext()); v.Allowed && err != nil {
			t.Errorf("an unreadable policy gave %v", v)
		}
		_, err = json.Marshal(engine.Dump())
		must(t, err)
	})
}

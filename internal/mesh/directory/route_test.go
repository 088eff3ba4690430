package directory_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/prototext"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

const own = `workload {uid: "me" name: "me" namespace: "ns" node: "n1" locality {region: "r" zone: "z"} services {key: "ns/own" value {}}}`

// change reads an address, in which <10.0.0.1> stands for an IP address's bytes.
func change(t *testing.T, text string) []directory.Change {
	text = regexp.MustCompile(`<[0-9a-f.:]+>`).ReplaceAllStringFunc(text, func(ip string) string {
		return `"\x` + strings.ReplaceAll(fmt.Sprintf("% x", netip.MustParseAddr(strings.Trim(ip, "<>")).AsSlice()), " ", `\x`) + `"`
	})
	address := new(workloadpb.Address)
	if err := prototext.Unmarshal([]byte(text), address); err != nil {
		t.Fatal(err)
	}
	return []directory.Change{{Name: address.ResourceName(), Address: address}}
}

func newDirectory(t *testing.T, addresses ...string) (*directory.Directory, *directory.Workload) {
	d := directory.New(directory.Options{
		Self: directory.Self{Namespace: "ns", Name: "me", ServiceAccount: "default", Node: "n1"},
		Resolve: func(context.Context, string) ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("10.0.0.9")}, nil
		},
	})
	for _, text := range addresses {
		if rejections := d.Apply(change(t, text), nil); len(rejections) > 0 {
			t.Fatal(rejections)
		}
	}
	self, _ := d.Self()
	return d, self
}

// service is at 10.96.0.1:80.
func service(fields string) string {
	return `service {namespace: "ns" hostname: "s" addresses {address: <10.96.0.1>} ports {service_port: 80 target_port: 81} ` + fields + `}`
}

func pod(n int, fields string) string {
	return fmt.Sprintf(`workload {uid: "p%d" namespace: "ns" addresses: <10.0.0.%d> %s}`, n, n, fields)
}

func endpoint(n int, fields string) string { return pod(n, `services {key: "ns/s" value {}} `+fields) }

func gateway(n int) string {
	return fmt.Sprintf(`{address {address: <10.0.0.%d>} hbone_mtls_port: 15009}`, n)
}

// tally counts the outcomes of many routes.
func tally(t *testing.T, host string, addresses ...string) map[string]int {
	d, self := newDirectory(t, append(addresses, own)...)
	counts := make(map[string]int)
	for range 1000 {
		switch route, err := d.RouteHost(t.Context(), self, host, 80); {
		case errors.Is(err, directory.ErrOtherNetwork):
			counts["other network"]++
		case errors.Is(err, directory.ErrNoEndpoint):
			counts["none"]++
		case route.HBONE:
			counts[fmt.Sprintf("%v>%s/%d", route.NextHop, route.Authority, len(route.Identities))]++
		default:
			counts[route.NextHop.String()]++
		}
	}
	return counts
}

func TestRoutes(t *testing.T) {
	const vip, hbone, near, far = "10.96.0.1", `tunnel_protocol: HBONE`, `locality {region: "r" zone: "y"}`, `locality {region: "q" zone: "z"}`
	prefer := func(mode string) string {
		return service(`load_balancing {routing_preference: [REGION, ZONE] mode: ` + mode + `}`)
	}
	// rival leads to pod n, as its waypoint.
	rival := func(n int, namespace, length, fields string) string {
		return fmt.Sprintf(`service {namespace: %q hostname: "r%d" addresses {address: <10.96.0.1> length: %s} waypoint %s %s}`, namespace, n, length, gateway(n), fields)
	}
	const first, second = "10.0.0.1:15009>10.96.0.1:80/1", "10.0.0.2:15009>10.96.0.1:80/1"
	rivals := func(a, b string) []string { return []string{a, b, pod(1, ``), pod(2, ``)} }
	for name, c := range map[string]struct {
		host, want string
		mesh       []string
	}{
		"health":               {vip, "10.0.0.1:81", []string{endpoint(1, ``), endpoint(2, `status: UNHEALTHY`), service(``)}},
		"any health":           {vip, "10.0.0.2:81", []string{service(`load_balancing {health_policy: ALLOW_ALL}`), endpoint(2, `status: UNHEALTHY`)}},
		"port override":        {vip, "10.0.0.1:82", []string{service(``), pod(1, `services {key: "ns/s" value {ports {service_port: 80 target_port: 82}}}`)}},
		"endpoint that left":   {vip, "none", []string{service(``), endpoint(1, ``), pod(1, ``)}},
		"service's identities": {vip, "10.0.0.1:15008>10.0.0.1:81/2", []string{service(`subject_alt_names: "x"`), endpoint(1, hbone)}},
		"failover":             {vip, "10.0.0.1:81", []string{prefer("FAILOVER"), endpoint(1, near), endpoint(2, far)}},
		"strict":               {vip, "none", []string{prefer("STRICT"), endpoint(1, near)}},
		"family":               {vip, "[fd00::1]:81", []string{service(`ip_families: IPV6_ONLY`), endpoint(1, `addresses: <fd00::1>`), endpoint(2, ``)}},
		"client's family":      {"fd00::9", "[fd00::1]:81", []string{service(`addresses {address: <fd00::9>}`), endpoint(1, `addresses: <fd00::1>`)}},
		"other network":        {vip, "other network", []string{service(``), endpoint(1, `network: "far"`)}},
		"own network first":    {vip, "10.0.0.2:81", []string{service(``), endpoint(1, `network: "far"`), endpoint(2, ``)}},
		"passthrough":          {vip, "10.96.0.1:80", []string{service(`load_balancing {mode: PASSTHROUGH}`), endpoint(1, ``)}},
		"host network":         {"10.0.0.1", "10.0.0.1:80", []string{pod(1, hbone+` network_mode: HOST_NETWORK`)}},
		"missing waypoint":     {vip, "none", []string{service(`waypoint ` + gateway(7)), endpoint(1, ``)}},
		"weighted waypoints": {vip, first + " " + second, rivals(pod(3, ``), service(`waypoint `+gateway(3)+
			` weighted_waypoints [{weight: 1 destination `+gateway(1)+`}, {weight: 1 destination `+gateway(2)+`}, {destination `+gateway(3)+`}]`))},
		"we are the waypoint": {"10.0.0.1", "10.0.0.1:80", []string{
			`service {namespace: "ns" hostname: "own"}`, pod(1, `waypoint {hostname {namespace: "ns" hostname: "own"} hbone_mtls_port: 1}`),
		}},
		"own namespace":         {vip, second, rivals(rival(1, "a", "32", `canonical: true`), rival(2, "ns", "32", ``))},
		"canonical":             {vip, second, rivals(rival(1, "a", "32", ``), rival(2, "b", "32", `canonical: true`))},
		"first seen":            {vip, first, append(rivals(rival(1, "a", "32", ``), rival(2, "b", "32", ``)), rival(1, "a", "32", ``))},
		"invisible":             {vip, second, rivals(rival(1, "a", "32", `visibility: NAMESPACE`), rival(2, "b", "8", ``))},
		"longest prefix":        {vip, second, rivals(rival(1, "a", "8", `canonical: true`), rival(2, "b", "16", ``))},
		"own namespace's range": {vip, first, rivals(rival(1, "ns", "8", ``), rival(2, "b", "16", ``))},
		"peer within a range": {"10.0.0.1", "10.0.0.1:15008>10.0.0.1:80/1", []string{
			service(`addresses {address: <10.0.0.0> length: 8} load_balancing {mode: PASSTHROUGH}`), pod(1, hbone),
		}},
		"name that leads to a peer": {vip, "10.0.0.9:15008>10.0.0.9:81/1", []string{
			service(``), `workload {uid: "dns" hostname: "x" services {key: "ns/s" value {}}}`, pod(9, hbone),
		}},
		"outside name": {"example.org", "10.0.0.9:80", nil},
		"name without an address": {"a.example.org", "10.0.0.1:15009>a.example.org:80/1", []string{
			`service {hostname: "*.example.org" waypoint ` + gateway(1) + `}`, pod(1, ``),
		}},
	} {
		if got := strings.Join(slices.Sorted(maps.Keys(tally(t, c.host, c.mesh...))), " "); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestCapacity(t *testing.T) {
	counts := tally(t, "s", service(``), endpoint(1, ``), endpoint(2, `capacity {value: 4}`), endpoint(3, `capacity {}`))
	// 200 are expected, and the bounds are eight standard deviations away.
	if n := counts["10.0.0.1:81"]; n < 100 || n > 300 || len(counts) != 2 {
		t.Error(counts)
	}
}

func TestRejectionKeepsTheLastVersion(t *testing.T) {
	d, self := newDirectory(t, own, service(``), endpoint(1, `tunnel_protocol: HBONE`))
	for _, bad := range []string{
		endpoint(1, `addresses: "abc"`), endpoint(1, `tunnel_protocol: 9`), endpoint(1, `waypoint {hbone_mtls_port: 1}`), endpoint(1, `application_tunnel {protocol: 5}`),
		service(`ports {service_port: 65536}`), service(`addresses {address: <10.0.0.0> length: 33}`), service(`visibility: 2`), service(`load_balancing {mode: 9}`), ``,
	} {
		rejections := d.Apply(change(t, bad), nil)
		if route, err := d.RouteHost(t.Context(), self, "s", 80); len(rejections) != 1 || err != nil || !route.HBONE {
			t.Errorf("%s: rejections = %v, route = %+v, %v", bad, rejections, route, err)
		}
	}
}

func TestAwaitSelf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, _ := newDirectory(t, strings.Replace(own, "n1", "n2", 1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if self, err := d.AwaitSelf(ctx); err == nil {
			t.Errorf("took %+v, which is on another node", self)
		}
		arrival := change(t, own)
		time.AfterFunc(time.Second, func() { d.Apply(arrival, nil) })
		if self, err := d.AwaitSelf(t.Context()); err != nil || self.Identity != "spiffe://cluster.local/ns/ns/sa/default" {
			t.Errorf("self = %+v, %v", self, err)
		}
		_, changed := d.Self()
		d.Apply(nil, []string{"me"})
		<-changed
		if self, _ := d.Self(); self != nil {
			t.Error("our workload outlived its removal")
		}
	})
}

func TestOurRejectedWorkloadStillListsItsPolicies(t *testing.T) {
	d, _ := newDirectory(t, own)
	rejections := d.Apply(change(t, `workload {uid: "me" addresses: "abc" authorization_policies: "ns/new"}`), nil)
	if self, _ := d.Self(); len(rejections) != 1 || self.Node != "n1" || !slices.Equal(self.Policies, []string{"ns/new"}) {
		t.Errorf("rejections = %v, self = %+v", rejections, self)
	}
}

func TestARejectedRangeGetsNoPlaintext(t *testing.T) {
	d, self := newDirectory(t, own, pod(1, ``))
	d.Apply(change(t, service(`addresses {address: <10.0.0.0> length: 24} visibility: 2`)), nil)
	want := func(ip string, refused bool) {
		t.Helper()
		if route, err := d.RouteHost(t.Context(), self, ip, 80); (err != nil) != refused {
			t.Errorf("%s: route = %+v, %v", ip, route, err)
		}
	}
	want("10.0.0.7", true)
	want("10.0.0.1", false)
	want("10.0.1.7", false)
	d.Apply(nil, []string{"ns/s"})
	want("10.0.0.7", false)
}

func TestAPeerThatLeftGetsNoPlaintextForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const hbone = `tunnel_protocol: HBONE`
		d, self := newDirectory(t, own, pod(1, hbone), pod(2, hbone), pod(3, ``), pod(4, hbone), pod(5, hbone))
		d.Apply(change(t, pod(4, ``)), []string{"p1", "p2", "p3"})
		d.Apply(change(t, `workload {uid: "heir" addresses: <10.0.0.2>}`), nil)
		d.Apply(change(t, `workload {uid: "p5" addresses: <10.0.0.6> tunnel_protocol: HBONE}`), nil)
		refused := func() (ips []int) {
			for n := 1; n <= 6; n++ {
				if _, err := d.RouteHost(t.Context(), self, fmt.Sprint("10.0.0.", n), 80); err != nil {
					ips = append(ips, n)
				}
			}
			return ips
		}
		time.Sleep(5*time.Minute - 1)
		if got := refused(); !slices.Equal(got, []int{1, 5}) {
			t.Errorf("refused: %v", got)
		}
		time.Sleep(time.Nanosecond)
		if got := refused(); got != nil {
			t.Errorf("refused in the end: %v", got)
		}
	})
}

func TestAnApplicationTunnelCannotLeadToOurOwnPort(t *testing.T) {
	d := directory.New(directory.Options{Self: directory.Self{Namespace: "ns", Name: "me", ServiceAccount: "default"}, OwnPorts: []uint16{15080}})
	d.Apply(change(t, `workload {uid: "me" name: "me" namespace: "ns" application_tunnel {port: 15080}}`), nil)
	self, _ := d.Self()
	if target, refusal := d.Inbound(t.Context(), self, netip.MustParseAddr("10.0.0.1"), "10.0.0.1:80"); refusal == nil {
		t.Errorf("it leads to %v", target.Address)
	}
}

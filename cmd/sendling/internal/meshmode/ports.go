package meshmode

import (
	"cmp"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// Port is an address that can be moved or turned off.
type Port struct {
	Name, Use string
	number    uint16
	local     bool
	// inZtunnel and inEnvoy say which roles have it.
	inZtunnel, inEnvoy bool
}

// Ports lists them all.
func Ports() []Port {
	return []Port{
		{"hbone", "tunnels from the mesh", 15008, false, true, false},
		{"inbound", "redirected plaintext to the workload", 15006, false, true, false},
		{"outbound", "the workload's redirected connections", 15001, false, true, false},
		{"socks5", "SOCKS5, which is off by default", 15080, true, true, false},
		{"connect", "HTTP CONNECT", 15002, true, true, false},
		{"dns", "DNS", 15053, true, true, false},
		{"readiness", "/healthz/ready", 15021, false, true, true},
		{"metrics", "/metrics", 15020, false, true, true},
		{"prometheus", "/stats/prometheus of a gateway or a waypoint", 15090, false, false, true},
		{"admin", "the admin port", 15000, true, true, true},
	}
}

// Flag returns the name of the flag that gives the address.
func (p Port) Flag() string { return p.Name + "-address" }

// Variable returns the name of the variable that gives the address.
func (p Port) Variable() string { return "SENDLING_" + strings.ToUpper(p.Name) + "_ADDRESS" }

const off = "off"

// binding is where a port listens.
type binding struct {
	netip.AddrPort
	// Origin is the flag or variable that moves it.
	Origin string
}

type ports struct {
	// Bound lacks those that are off.
	Bound map[string]*binding
	// Own are those to which no connection may be led.
	Own []uint16
	// DNS has both loopback addresses, unless it was given one.
	DNS       []netip.AddrPort
	Resolvers []netip.AddrPort
}

// MetricsClusters returns the clusters of Istio's bootstrap that lead back to the proxy's metrics, to
// which an EnvoyFilter may route. Under pilot-agent one of them reaches the admin port; here neither does.
func (p ports) MetricsClusters() map[string]netip.AddrPort {
	bound := cmp.Or(p.Bound["metrics"], p.Bound["prometheus"])
	if bound == nil || bound.Port() == 0 {
		return nil
	}
	address := bound.AddrPort
	if address.Addr().IsUnspecified() {
		address = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port())
	}
	return map[string]netip.AddrPort{"prometheus_stats": address, "agent": address}
}

func (e *environment) ports(host Host, proxy proxyConfig, ipv6 bool) ports {
	defaults := make(map[string]setting)
	if !e.boolean("UNSTABLE_ENABLE_SOCKS5", false) {
		defaults["socks5"] = setting{Value: off}
	}
	if address := proxy.Metadata["DNS_PROXY_ADDR"]; address != "" {
		defaults["dns"] = setting{"ISTIO_META_DNS_PROXY_ADDR", address}
	}
	if capture, set := proxy.Metadata["DNS_CAPTURE"]; set && !strings.EqualFold(capture, "true") {
		defaults["dns"] = setting{Value: off}
	}
	if !e.boolean("ENABLE_PROXY", true) {
		for _, name := range []string{"hbone", "inbound", "outbound", "socks5", "connect"} {
			defaults[name] = setting{Value: off}
		}
	}
	all := e.bind(host, defaults, map[string]uint16{"admin": proxy.AdminPort, "metrics": proxy.StatsPort}, ipv6)
	all.Resolvers = e.resolvers()
	return all
}

// bind places the role's ports. A flag comes first, then the port's variable, then defaults, and then numbers.
func (e *environment) bind(host Host, defaults map[string]setting, numbers map[string]uint16, ipv6 bool) ports {
	everywhere := netip.IPv4Unspecified()
	if ipv6 = ipv6 && host.IPv6; ipv6 {
		everywhere = netip.IPv6Unspecified()
	}
	all := ports{Bound: make(map[string]*binding)}
	for _, port := range Ports() {
		given := setting{port.Variable(), e.text(port.Variable())}
		if flag := host.Addresses[port.Name]; flag != "" {
			given = setting{"--" + port.Flag(), flag}
		} else if given.Value == "" {
			fallback := defaults[port.Name]
			given = setting{cmp.Or(fallback.Name, given.Name), fallback.Value}
		}
		if given.Value == off {
			continue
		}
		if envoy := host.Role.replacesEnvoy(); envoy && !port.inEnvoy || !envoy && !port.inZtunnel {
			if given.Value != "" {
				e.note(given.Name, "it has no effect, as this role has no such port of its own")
			}
			continue
		}
		given = given.or(":" + strconv.Itoa(int(cmp.Or(numbers[port.Name], port.number))))
		address, named := e.listenAddress(given, port, everywhere)
		all.Bound[port.Name] = &binding{address, given.Name}
		switch port.Name {
		case "dns":
			all.DNS = []netip.AddrPort{address}
			if ipv6 && !named {
				all.DNS = append(all.DNS, netip.AddrPortFrom(netip.IPv6Loopback(), address.Port()))
			}
		case "hbone", "inbound", "outbound", "socks5", "connect":
			if address.Port() != 0 {
				all.Own = append(all.Own, address.Port())
			}
		}
	}
	return all
}

// listenAddress also reports whether the IP address was spelled out.
func (e *environment) listenAddress(given setting, port Port, everywhere netip.Addr) (_ netip.AddrPort, named bool) {
	host, digits, _ := net.SplitHostPort(given.Value)
	ip, err := netip.ParseAddr(host)
	named = err == nil && ip.Zone() == ""
	if host == "localhost" || host == "" && port.local {
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	} else if host == "" {
		ip = everywhere
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	switch {
	case err != nil || !ip.IsValid() || ip.Zone() != "":
		e.fail(given.Name, "this is not an address to listen on", "write IP:PORT, [IPv6]:PORT, :PORT or off")
	case port.local && port.Name != "dns" && !ip.IsLoopback():
		e.fail(given.Name, "this port asks nobody who they are, so other hosts must not reach it", "give a loopback address")
	}
	return netip.AddrPortFrom(ip, uint16(number)), named
}

func (e *environment) resolvers() (all []netip.AddrPort) {
	const name = "SENDLING_DNS_RESOLVERS"
	for text := range strings.FieldsSeq(strings.ReplaceAll(e.text(name), ",", " ")) {
		address, err := netip.ParseAddrPort(text)
		if ip, bare := netip.ParseAddr(text); bare == nil {
			address = netip.AddrPortFrom(ip, 53)
		} else if err != nil {
			e.fail(name, "this is not a list of name servers", "write it like 10.0.0.2,10.0.0.3:53")
			return nil
		}
		all = append(all, address)
	}
	return all
}

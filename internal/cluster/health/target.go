package health

import (
	"context"
	"net"
	"net/netip"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/transport"
)

// Target is an endpoint to check. Its functions are called with no lock of this package held,
// and must not take the configuration lock.
type Target struct {
	Override Override
	// Scheme, if not empty, takes the place of the cluster's.
	Scheme string
	// Addresses returns where the endpoint now is: at least one address.
	Addresses func() []net.Addr
	// Dial connects to one of the addresses, with the cluster's transport but outside its
	// pools, statistics and circuit breakers. It adds the endpoint's Hostname to tls.
	Dial func(ctx context.Context, addresses []net.Addr, tls transport.Target) (net.Conn, error)
	// Changed is called after the state changes, and should read [Monitor.State] afresh. It may
	// still be called just after [Monitor.Stop]. Only [Monitor.Inspect] calls it on its caller's
	// goroutine, so everything else may be called under a lock that Changed takes.
	Changed func()
	// Passed, if not nil, is called after each check that passes and leaves the endpoint healthy.
	Passed func()
	// Describe says in an event which endpoint this is. It is called only if there is an event log.
	Describe func(*datav3.HealthCheckEvent)
}

// Override is an endpoint's health_check_config. The zero value changes nothing. Compare
// two with ==: an endpoint whose Override changes needs a new [Monitor].
type Override struct {
	disabled bool
	hostname string
	ip       netip.Addr
	// port is zero for the endpoint's own.
	port uint16
	pipe string
}

// CompileOverride compiles the health_check_config at s, which may be nil.
func CompileOverride(s compile.Scope, cfg *endpointv3.Endpoint_HealthCheckConfig) Override {
	o := Override{disabled: cfg.GetDisableActiveHealthCheck(), hostname: cfg.GetHostname()}
	checkAuthority(s.Field("hostname"), o.hostname)
	if cfg.GetAddress() != nil {
		switch address, _ := compile.Address(s.Field("address"), cfg.GetAddress()); address := address.(type) {
		case *net.TCPAddr:
			o.ip, o.port = address.AddrPort().Addr().Unmap(), address.AddrPort().Port()
		case *net.UnixAddr:
			o.pipe = address.Name
		}
	}
	if port := cfg.GetPortValue(); port != 0 {
		o.port = uint16(port)
		if o.pipe != "" {
			s.Field("port_value").Fail("the address is a pipe, which has no port", "remove it")
		}
	}
	return o
}

// addresses returns where checks go.
func (t *Target) addresses() []net.Addr {
	o, own := t.Override, t.Addresses()
	switch {
	case o.pipe != "":
		return []net.Addr{&net.UnixAddr{Net: "unix", Name: o.pipe}}
	case o.ip.IsValid():
		return []net.Addr{net.TCPAddrFromAddrPort(netip.AddrPortFrom(o.ip, o.port))}
	case o.port == 0:
		return own
	}
	moved := make([]net.Addr, len(own))
	for i, address := range own {
		moved[i] = address
		if tcp, ok := address.(*net.TCPAddr); ok {
			moved[i] = &net.TCPAddr{IP: tcp.IP, Zone: tcp.Zone, Port: int(o.port)}
		}
	}
	return moved
}

// host is the last resort for the host of a request.
func (t *Target) host() string {
	if address := t.addresses()[0]; httpguts.ValidHostHeader(address.String()) && address.Network() == "tcp" {
		return address.String()
	}
	return "localhost"
}

// name is the endpoint's address, as the rest of the proxy logs it.
func (t *Target) name() string { return t.Addresses()[0].String() }

package main

import (
	"errors"
	"net/netip"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	bootstrapv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/protopart"
)

// statusAddress is a flag that opens one page of the admin port to other hosts.
type statusAddress struct{ at netip.AddrPort }

func (*statusAddress) Type() string { return "address" }

func (a *statusAddress) String() string {
	if !a.at.IsValid() {
		return ""
	}
	return a.at.String()
}

func (a *statusAddress) Set(text string) (err error) {
	if a.at, err = netip.ParseAddrPort(text); err != nil {
		return errors.New("write an IP address and a port, as in 0.0.0.0:15020 or [::]:15020")
	}
	return nil
}

// proto returns nil unless the flag was given.
func (a *statusAddress) proto() *corev3.Address {
	if !a.at.IsValid() {
		return nil
	}
	address := protopart.SocketAddress(a.at.Addr().String(), uint32(a.at.Port()))
	address.GetSocketAddress().Ipv4Compat = a.at.Addr() == netip.IPv6Unspecified()
	return address
}

func (c *commandLine) addStatusPorts(bootstrap *bootstrapv3.Bootstrap) error {
	ports := &bootstrapv1.StatusPorts{Readiness: c.readiness.proto(), Metrics: c.metrics.proto()}
	if ports.Readiness == nil && ports.Metrics == nil {
		return nil
	}
	if c.readiness == c.metrics && c.metrics.at.Port() != 0 {
		return errors.New("--readiness-address and --metrics-address are the same; give each a port of its own")
	}
	for _, extension := range bootstrap.GetBootstrapExtensions() {
		if extension.GetTypedConfig().MessageIs(ports) {
			return errors.New("the bootstrap has StatusPorts already; remove that, or --readiness-address and --metrics-address")
		}
	}
	bootstrap.BootstrapExtensions = append(bootstrap.BootstrapExtensions,
		&corev3.TypedExtensionConfig{Name: "sendling.status_ports", TypedConfig: compile.Pack(ports)})
	return nil
}

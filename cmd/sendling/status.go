package main

import (
	"errors"
	"net/netip"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	sendlingv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/internal/compile"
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
	return &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
		Address: a.at.Addr().String(), PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: uint32(a.at.Port())},
		Ipv4Compat: a.at.Addr() == netip.IPv6Unspecified(),
	}}}
}

func (c *commandLine) addStatusPorts(bootstrap *bootstrapv3.Bootstrap) error {
	ports := &sendlingv1.StatusPorts{Readiness: c.readiness.proto(), Metrics: c.metrics.proto()}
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

// Package protopart makes the parts of Envoy's messages that many packages write.
package protopart

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
)

// Text mends what a protobuf string cannot hold, as Envoy does.
func Text(text string) string { return strings.ToValidUTF8(text, "!") }

// SocketAddress returns the address of a TCP port.
func SocketAddress(host string, port uint32) *corev3.Address {
	return &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
		Address: host, PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: port},
	}}}
}

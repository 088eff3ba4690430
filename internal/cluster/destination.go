package cluster

import (
	"net"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/message"
)

// destination is where a client of a dynamic forward proxy cluster asks to go.
type destination struct {
	host dns.Host
	port uint16
}

// destinationOf tries Envoy's sources in Envoy's order. req is nil for a proxied TCP connection.
func destinationOf(state message.State, conn *message.Conn, req *message.Request, defaultPort uint16) (destination, error) {
	authority, set := state.Lookup(message.DynamicHostKey)
	switch {
	case set:
	case req != nil:
		authority = req.Authority
	case conn != nil:
		authority = conn.ServerName
	}
	to, err := parseDestination(authority, defaultPort)
	if text, set := state.Lookup(message.DynamicPortKey); set {
		if port, ok := parsePort(text); ok {
			to.port = port
		}
	}
	return to, err
}

// parseDestination takes a host with or without a port, and an IPv6 address without brackets too.
func parseDestination(authority string, defaultPort uint16) (destination, error) {
	if authority == "" {
		return destination{}, &message.DestinationError{Fault: message.HostMissing}
	}
	text := hostOf(authority)
	host, ok := dns.ParseHost(text)
	rest := authority[len(text):]
	if authority[0] == '[' {
		var closed bool
		rest, closed = strings.CutPrefix(authority[1+len(text):], "]")
		ok = ok && closed && strings.Contains(text, ":")
	}
	to := destination{host: host, port: defaultPort}
	if ok && rest != "" && rest != ":" {
		to.port, ok = parsePort(rest[1:])
		ok = ok && rest[0] == ':'
	}
	if !ok {
		return destination{}, &message.DestinationError{Fault: message.HostInvalid, Host: text}
	}
	return to, nil
}

func parsePort(text string) (uint16, bool) {
	port, err := strconv.ParseUint(text, 10, 16)
	return uint16(port), err == nil && port != 0
}

// Network and String make a destination the address of an endpoint that is not resolved here.
func (d destination) Network() string { return "tcp" }
func (d destination) String() string {
	return net.JoinHostPort(d.host.String(), strconv.Itoa(int(d.port)))
}

// authority is the destination as a Host header has it.
func (d destination) authority(defaultPort uint16) string {
	return strings.TrimSuffix(d.String(), ":"+strconv.Itoa(int(defaultPort)))
}

// admit refuses a request for another host than the one that its connection is verified for.
func (d destination) admit(req *message.Request) error {
	if named, err := parseDestination(req.Authority, d.port); err != nil || !named.host.SameAs(d.host) {
		return &message.DestinationError{Fault: message.HostMismatch, Host: d.host.String()}
	}
	return nil
}

package cluster

import (
	"net/netip"
	"strings"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

// autoNames says which names of a TLS handshake come from the request.
type autoNames struct {
	sni, verify bool
	// stated is true if the configuration has upstream_http_protocol_options.
	stated bool
	// header, if the request has it, is used in place of the authority.
	header string
}

func (a *autoNames) fill(key *pool.Key, req *message.Request) error {
	if !a.sni && !a.verify {
		return nil
	}
	authority := req.Authority
	if a.header != "" {
		if value := req.Header.Get(a.header); value != "" {
			authority = value
		}
	}
	host := strings.ToLower(hostOf(authority))
	if a.sni && !isIPAddress(host) {
		key.ServerName = host
	}
	if a.verify {
		// An empty name would turn the check off.
		if host == "" {
			return &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: "TLS error: the request names no host to verify"}
		}
		key.VerifyName = host
	}
	return nil
}

// pin has a handshake name and verify the host that is dialled, whatever the request says.
func (a *autoNames) pin(names *transport.Target, host dns.Host) {
	names.Hostname = host.String()
	if a.sni && !host.IsAddress() {
		names.ServerName = names.Hostname
	}
	if a.verify {
		names.VerifyName = names.Hostname
	}
}

// hostOf strips a port, and the brackets of an IPv6 address.
func hostOf(authority string) string {
	if inner, ok := strings.CutPrefix(authority, "["); ok {
		host, _, _ := strings.Cut(inner, "]")
		return host
	}
	if host, port, _ := strings.Cut(authority, ":"); !strings.Contains(port, ":") {
		return host
	}
	return authority
}

func isIPAddress(host string) bool {
	// A failed parse allocates, so ordinary names are told apart first.
	if !strings.Contains(host, ":") && strings.Trim(host, "0123456789.") != "" {
		return false
	}
	_, err := netip.ParseAddr(host)
	return err == nil
}

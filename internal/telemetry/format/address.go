package format

import (
	"cmp"
	"net"
	"net/netip"
	"strings"
)

// address is an IP address and port, or else a Unix socket's path or a host's name.
type address struct {
	ip   netip.AddrPort
	name string
}

func (a address) whole() value {
	if a.ip.IsValid() {
		return text(a.ip.String())
	}
	return nonEmpty(a.name)
}

func (a address) withoutPort() value {
	if a.ip.IsValid() {
		return text(a.ip.Addr().String())
	}
	return nonEmpty(a.name)
}

func (a address) port() value {
	if a.ip.IsValid() {
		return number(int64(a.ip.Port()))
	}
	return value{}
}

func addressCommand(name string) reader {
	switch name {
	case "UPSTREAM_HOST":
		return func(in Input) value { return nonEmpty(in.Info.Upstream.Host) }
	case "UPSTREAM_HOST_NAME":
		return func(in Input) value { return nonEmpty(cmp.Or(in.Info.Upstream.Hostname, in.Info.Upstream.Host)) }
	case "UPSTREAM_HOST_NAME_WITHOUT_PORT":
		return upstreamNameWithoutPort
	}
	for _, form := range []struct {
		suffix string
		render func(address) value
	}{{"_ADDRESS", address.whole}, {"_ADDRESS_WITHOUT_PORT", address.withoutPort}, {"_PORT", address.port}} {
		if end, ok := strings.CutSuffix(name, form.suffix); ok {
			if find := addressOf(end); find != nil {
				return func(in Input) value { return form.render(find(in)) }
			}
		}
	}
	return nil
}

func addressOf(end string) func(Input) address {
	switch end {
	case "DOWNSTREAM_REMOTE":
		return clientAddress
	case "DOWNSTREAM_DIRECT_REMOTE":
		return socketPeerAddress
	case "DOWNSTREAM_LOCAL":
		return listenerAddress
	case "DOWNSTREAM_DIRECT_LOCAL":
		return socketAddress
	case "UPSTREAM_REMOTE":
		return upstreamAddress
	case "UPSTREAM_LOCAL":
		return func(in Input) address { return fromNet(in.Info.Upstream.LocalAddr) }
	}
	return nil
}

func fromNet(addr net.Addr) address {
	switch addr := addr.(type) {
	case nil:
		return address{}
	case *net.TCPAddr:
		ip := addr.AddrPort()
		return address{ip: netip.AddrPortFrom(ip.Addr().Unmap(), ip.Port())}
	case *net.UnixAddr:
		if addr == nil || addr.Name == "@" { // An unnamed socket.
			return address{}
		}
	}
	return address{name: addr.String()}
}

func listenerAddress(in Input) address {
	if in.Info.Conn == nil {
		return address{}
	}
	return fromNet(in.Info.Conn.LocalAddr())
}

// socketAddress is where the connection arrived, whatever its original destination.
func socketAddress(in Input) address {
	if in.Info.Conn == nil {
		return address{}
	}
	return fromNet(in.Info.Conn.Conn.LocalAddr())
}

// peerAddress falls back on the listener's path, since a Unix socket's client has no name.
func peerAddress(in Input) address {
	if in.Info.Conn == nil {
		return address{}
	}
	if peer := fromNet(in.Info.Conn.RemoteAddr()); peer != (address{}) {
		return peer
	}
	return listenerAddress(in)
}

// socketPeerAddress is the other end of the socket, whomever a PROXY header names.
func socketPeerAddress(in Input) address {
	if conn := in.Info.Conn; conn == nil || conn.Remote == nil || conn.Conn == nil {
		return peerAddress(in)
	}
	if peer := fromNet(in.Info.Conn.Conn.RemoteAddr()); peer != (address{}) {
		return peer
	}
	return socketAddress(in)
}

// clientAddress has port 0 if it came from x-forwarded-for.
func clientAddress(in Input) address {
	peer := peerAddress(in)
	if client := in.Info.ClientIP.Unmap(); client.IsValid() && client != peer.ip.Addr() {
		return address{ip: netip.AddrPortFrom(client, 0)}
	}
	return peer
}

func upstreamAddress(in Input) address {
	if ip, err := netip.ParseAddrPort(in.Info.Upstream.Host); err == nil {
		return address{ip: ip}
	}
	return address{name: in.Info.Upstream.Host}
}

func upstreamNameWithoutPort(in Input) value {
	name := in.Info.Upstream.Hostname
	if name == "" {
		return upstreamAddress(in).withoutPort()
	}
	if host, _, err := net.SplitHostPort(name); err == nil {
		return text(host)
	}
	return text(name)
}

// Package socks5 is the server's side of a SOCKS5 handshake (RFC 1928), for CONNECT without authentication.
package socks5

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
)

// Reply is the answer to a request.
type Reply byte

// The replies, in the RFC's order.
const (
	Succeeded Reply = iota
	GeneralFailure
	NotAllowed
	NetworkUnreachable
	HostUnreachable
	ConnectionRefused
	TimedOut
	commandNotSupported
	addressNotSupported
)

const (
	version = 5

	noAuthentication, noAcceptableMethod = 0, 0xff
	connectCommand                       = 1
	ipv4Address, hostName, ipv6Address   = 1, 3, 4
)

// Accept reads a client's greeting and request, and no more. The host is an IP address, or
// whatever text the client sent. After an error the client has been told what it can be.
func Accept(conn io.ReadWriter) (host string, port uint16, err error) {
	in := reader{from: conn}
	if first := in.take(1)[0]; in.err == nil && first != version {
		return "", 0, fmt.Errorf("the client does not speak SOCKS5: its first byte is %#02x", first)
	}
	methods := in.takeCounted()
	if in.err != nil {
		return "", 0, in.err
	}
	if !slices.Contains(methods, noAuthentication) {
		_, _ = conn.Write([]byte{version, noAcceptableMethod})
		return "", 0, errors.New("the SOCKS5 client insists on authentication, which is not supported")
	}
	if _, err := conn.Write([]byte{version, noAuthentication}); err != nil {
		return "", 0, err
	}
	return readRequest(conn)
}

func readRequest(conn io.ReadWriter) (host string, port uint16, err error) {
	refuse := func(reply Reply, format string, value byte) (string, uint16, error) {
		_ = Answer(conn, reply)
		return "", 0, fmt.Errorf(format, value)
	}
	in := reader{from: conn}
	head := in.take(4)
	switch kind := head[3]; {
	case in.err != nil:
	case head[0] != version:
		return refuse(GeneralFailure, "the request has SOCKS version %d", head[0])
	case kind == ipv4Address:
		host = netip.AddrFrom4([4]byte(in.take(4))).String()
	case kind == ipv6Address:
		host = netip.AddrFrom16([16]byte(in.take(16))).String()
	case kind == hostName:
		host = string(in.takeCounted())
	default:
		return refuse(addressNotSupported, "SOCKS5 has no address type %d", kind)
	}
	if port = binary.BigEndian.Uint16(in.take(2)); in.err != nil {
		return "", 0, in.err
	}
	if head[1] != connectCommand {
		return refuse(commandNotSupported, "SOCKS5 command %d is not supported, only CONNECT", head[1])
	}
	return host, port, nil
}

// Answer replies to the request. It gives no bound address, since a tunnel has none.
func Answer(conn io.Writer, reply Reply) error {
	_, err := conn.Write([]byte{version, byte(reply), 0, ipv4Address, 0, 0, 0, 0, 0, 0})
	return err
}

// reader gives zeros once it has failed.
type reader struct {
	from io.Reader
	err  error
}

func (r *reader) take(n int) []byte {
	data := make([]byte, n)
	if r.err == nil {
		if _, err := io.ReadFull(r.from, data); err != nil {
			r.err = fmt.Errorf("the SOCKS5 handshake was cut short: %w", err)
		}
	}
	return data
}

func (r *reader) takeCounted() []byte { return r.take(int(r.take(1)[0])) }

package e2e

import (
	"errors"
	"net"
	"syscall"
	"testing"
)

// closedAddress returns an address that refuses connections, and that no other test can take.
func closedAddress(t *testing.T) string {
	// The client's end of a connection holds a port on which nothing listens.
	listener := must(net.Listen("tcp4", "127.0.0.1:0"))(t)
	holder := must(net.Dial("tcp4", listener.Addr().String()))(t)
	t.Cleanup(func() {
		_ = holder.Close()
		_ = listener.Close()
	})
	return holder.LocalAddr().String()
}

// reservedAddress returns a loopback address on which a test can listen again and again.
func reservedAddress(t *testing.T) string {
	l := must(net.Listen("tcp4", "127.0.0.1:0"))(t)
	holdPort(t, l, "127.0.0.1")
	return l.Addr().String()
}

// holdPort closes a listener, and keeps its port from being handed out on those addresses.
func holdPort(t *testing.T, l net.Listener, ips ...string) {
	_, port, _ := net.SplitHostPort(l.Addr().String())
	for _, ip := range ips {
		// An accepted connection keeps the kernel from giving the port to anyone else.
		dialled, accepted := must(net.Dial("tcp4", ip+":"+port))(t), must(l.Accept())(t)
		t.Cleanup(func() {
			_ = dialled.Close()
			_ = accepted.Close()
		})
	}
	_ = l.Close()
	waitNotListening(t, ips[0]+":"+port)
}

// waitNotListening allows for a closed listener that another test's child process holds until it execs.
func waitNotListening(t *testing.T, address string) {
	eventually(t, address+" refuses connections", func() bool {
		conn, err := net.Dial("tcp4", address)
		if err == nil {
			_ = conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	})
}

// listenOnceFree listens as soon as the address's last listener is gone.
func listenOnceFree(t *testing.T, address string) (l net.Listener) {
	eventually(t, address+" is free", func() bool {
		var err error
		l, err = net.Listen("tcp4", address)
		return err == nil
	})
	return l
}

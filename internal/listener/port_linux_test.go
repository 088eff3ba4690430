package listener

import (
	"context"
	"net"
	"testing"
)

func TestClosingFreesAPortUnlessTheSocketWasHandedToUs(t *testing.T) {
	for name, options := range map[string]Options{"ours": {}, "handed": {Listen: net.Listen}} {
		t.Run(name, func(t *testing.T) {
			socket, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
			if err != nil {
				t.Fatal(err)
			}
			// A connection keeps other tests from being given the port.
			holder, err := net.Dial("tcp4", socket.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			defer holder.Close()
			accepted, err := socket.Accept()
			if err != nil {
				t.Fatal(err)
			}
			defer accepted.Close()
			// As a child process has between fork and exec.
			copied, err := socket.File()
			if err != nil {
				t.Fatal(err)
			}
			defer copied.Close()

			b := &boundSocket{manager: &Manager{options: options}, socket: socket}
			b.open, b.markClosed = context.WithCancel(t.Context())
			b.close()
			again, err := net.Listen("tcp4", socket.Addr().String())
			if err == nil {
				defer again.Close()
			}
			if free, want := err == nil, options.Listen == nil; free != want {
				t.Errorf("the port is free: %v, want %v (%v)", free, want, err)
			}
		})
	}
}

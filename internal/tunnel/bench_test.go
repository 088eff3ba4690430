package tunnel

import (
	"crypto/tls"
	"io"
	"net"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// BenchmarkThroughput has both ends in one process, over loopback and TLS 1.3.
func BenchmarkThroughput(b *testing.B) {
	b.Run("tunnel", func(b *testing.B) {
		r := newRig(b, Options{}, Options{})
		client, server := tlsPair(b)
		r.pipe = func() (net.Conn, net.Conn) { return client, server }
		from, to := r.pair()
		transfer(b, from, to)
	})
	b.Run("bare TLS", func(b *testing.B) {
		from, to := tlsPair(b)
		transfer(b, from, to)
	})
}

func transfer(b *testing.B, from, to net.Conn) {
	defer to.Close()
	const block = 128 << 10
	go func() {
		for data := make([]byte, block); ; {
			if _, err := from.Write(data); err != nil {
				_ = from.Close()
				return
			}
		}
	}()
	b.SetBytes(block)
	b.ReportAllocs()
	room := make([]byte, block)
	for b.Loop() {
		_, err := io.ReadFull(to, room)
		wantErr(b, err, nil)
	}
}

func tlsPair(b *testing.B) (client, server net.Conn) {
	ca, err := devca.New("bench")
	wantErr(b, err, nil)
	leaf, err := ca.Issue(devca.Subject{DNSNames: []string{"peer"}})
	wantErr(b, err, nil)
	l, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{leaf.TLS}})
	wantErr(b, err, nil)
	defer l.Close()
	sock, err := net.Dial("tcp", l.Addr().String())
	wantErr(b, err, nil)
	server, err = l.Accept()
	wantErr(b, err, nil)
	return tls.Client(sock, &tls.Config{RootCAs: ca.Pool(), ServerName: "peer"}), server
}

package tunnel

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/socket"
)

// certified is a connection whose peer showed a chain that is good for an hour.
type certified struct {
	net.Conn
	since time.Time
}

func (c certified) ConnectionState() tls.ConnectionState {
	// The last had no part in the verdict, or its expiry was allowed.
	return tls.ConnectionState{PeerCertificates: []*x509.Certificate{
		{NotAfter: c.since.Add(24 * time.Hour)}, {NotAfter: c.since.Add(time.Hour)}, {NotAfter: c.since.Add(-time.Hour)},
	}}
}

func TestNoTunnelOpensOnAnExpiredCertificate(t *testing.T) {
	for _, checker := range []string{"client", "server"} {
		bubble(t, "at the "+checker, func(t *testing.T) {
			r := newRig(t, Options{}, Options{})
			r.pipe = func() (net.Conn, net.Conn) {
				client, server := socket.Pipe(64<<10, &net.TCPAddr{Port: 1}, &net.TCPAddr{Port: 2})
				if checker == "client" {
					return certified{client, time.Now()}, server
				}
				return client, certified{server, time.Now()}
			}
			near, far := r.pair()
			time.Sleep(time.Hour - time.Second)
			r.pair()
			equal(t, "dials before the expiry", r.dials.Load(), 1)
			time.Sleep(2 * time.Second)
			synctest.Wait()
			r.pair()
			equal(t, "dials after it", r.dials.Load(), 2)
			wantCarried(t, near, far)
		})
	}
}

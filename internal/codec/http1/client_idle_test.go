package http1

import (
	"crypto/tls"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/socket"
)

func (d *dialled) disturb(as error) {
	if isEOF(as) {
		check(d.t, socket.CloseWrite(d.Conn))
	} else {
		d.send(okReply)
	}
}

// spoil disturbs a reserved connection, and waits until that has reached the client.
func (d *dialled) spoil(as error) {
	c := d.client.(*client)
	_, err := c.acquire() // so that no watcher takes the evidence
	check(d.t, err)
	d.disturb(as)
	conn := c.conn
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	raw, err := conn.(syscall.Conn).SyscallConn()
	check(d.t, err)
	check(d.t, raw.Read(func(fd uintptr) bool {
		_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
		return err == nil
	}))
}

func TestIdleClientNoticesPeer(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		for _, want := range []error{io.EOF, socket.ErrUnexpectedData} {
			d := dial(t, over)
			d.exchange()
			d.disturb(want)
			equal(t, "Closed", receive(t, d.closed), want)
			equal(t, "Reserve", d.client.Reserve(), false)
		}
	})
}

func TestWatchedClientIsReused(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		d := dial(t, over)
		c := d.client.(*client)
		watched := func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return c.watched != nil
		}
		for range 2 {
			for start := time.Now(); !watched(); time.Sleep(watchDelay / 5) {
				if time.Since(start) > patience {
					t.Fatal("no watcher started")
				}
			}
			d.exchange()
		}
	})
}

func TestClientLimits(t *testing.T) {
	timed(t, "idle", 90*time.Minute, func(t *testing.T) {
		d := dial(t, overPipe)
		time.Sleep(30 * time.Minute)
		d.exchange()
		check(t, <-d.closed)
	})
	maxDuration := func(o *codec.Options) { o.MaxDuration = time.Minute }
	timed(t, "maximum duration while idle", time.Minute, func(t *testing.T) {
		check(t, <-dial(t, overPipe, maxDuration).closed)
	})
	timed(t, "maximum duration while busy", time.Hour, func(t *testing.T) {
		d := dial(t, overPipe, maxDuration)
		results := d.start(getRequest(t))
		d.expect(get)
		time.Sleep(time.Hour)
		d.send(okReply)
		d.succeed(results).Close()
		equal(t, "Reserve", d.client.Reserve(), false)
		check(t, <-d.closed)
	})
	timed(t, "request count", 0, func(t *testing.T) {
		d := dial(t, overPipe, func(o *codec.Options) { o.MaxRequests = 2 })
		d.exchange()
		d.exchange()
		equal(t, "Reserve", d.client.Reserve(), false)
		check(t, <-d.closed)
		equal(t, "streams ended", len(d.streamEnded), 2)
	})
	timed(t, "drain while idle", 0, func(t *testing.T) {
		d := dial(t, overPipe)
		synctest.Wait()
		d.client.Drain()
		check(t, <-d.closed)
	})
	timed(t, "drain while busy", 0, func(t *testing.T) {
		d := dial(t, overPipe)
		results := d.start(getRequest(t))
		equal(t, "second Reserve", d.client.Reserve(), false)
		d.client.Drain()
		d.expect(get)
		d.send(okReply)
		d.succeed(results).Close()
		check(t, <-d.closed)
	})
}

// In TLS 1.3 a client learns that its certificate was refused only when it first reads.
func TestClientKeepsTLSAlert(t *testing.T) {
	refused := make(chan error, 1)
	d := dial(t, func(t *testing.T) (net.Conn, net.Conn) {
		clientConfig, serverConfig := tlsConfigs()
		serverConfig.ClientAuth = tls.RequireAnyClientCert
		ours, theirs := overTCP(t)
		client := tls.Client(ours, clientConfig)
		server := tls.Server(theirs, serverConfig)
		go func() { refused <- server.Handshake() }()
		check(t, client.Handshake())
		return client, server
	})
	var err error
	if d.client.Reserve() {
		_, err = d.client.RoundTrip(getRequest(t))
	} else {
		err = receive(t, d.closed)
	}
	if receive(t, refused) == nil || err == nil || !strings.Contains(err.Error(), "certificate required") {
		t.Errorf("error = %v, want the alert", err)
	}
}

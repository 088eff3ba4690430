//go:build unix

package socket

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"

	"github.com/sendling/sendling/internal/buffer"
)

const (
	// A TLS connection starts with records that fit a packet, and goes on to full ones.
	smallRecord = 1 << 10
	fullRecord  = 16 << 10
	// maxGathered is the most plaintext whose records wait for one system call.
	maxGathered = 120 << 10
)

// Batched returns conn's Read and Write. Where conn has TLS on a socket from [Wrap], they move
// many records at a time: by itself, crypto/tls makes a system call for each.
func Batched(conn net.Conn) io.ReadWriter {
	secure := false
	for layer := conn; ; {
		switch this := layer.(type) {
		case *tls.Conn:
			secure, layer = true, this.NetConn()
		case layered:
			layer = this.NetConn()
		case *rawConn:
			if secure {
				return &records{top: conn, socket: this}
			}
			return conn
		default:
			return conn
		}
	}
}

type records struct {
	top    net.Conn
	socket *rawConn
}

// Read waits for one record. While they come full, it adds those that have arrived since.
func (r *records) Read(p []byte) (int, error) {
	n, err := r.top.Read(p)
	if err != nil || n < fullRecord/2 || n == len(p) {
		return n, err
	}
	r.socket.probing.Store(true)
	defer r.socket.probing.Store(false)
	for err == nil && n < len(p) {
		var more int
		more, err = r.top.Read(p[n:])
		n += more
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return n, err
}

func (r *records) Write(p []byte) (written int, err error) {
	if len(p) <= smallRecord {
		return r.top.Write(p)
	}
	for err == nil && written < len(p) {
		piece := p[written:min(len(p), written+maxGathered)]
		r.socket.expect(len(piece))
		var n int
		n, err = r.top.Write(piece)
		if leftErr := r.socket.expectNothing(); err == nil {
			err = leftErr
		}
		written += n
	}
	return written, err
}

// expect has writes gathered until they add up to n bytes. Records are longer than what they
// hold, so the system call is still made within TLS's Write, which its Close knows how to interrupt.
func (c *rawConn) expect(n int) {
	c.out.Lock()
	defer c.out.Unlock()
	c.expected = n
}

// expectNothing sends what is left if TLS stopped short, such as an alert.
func (c *rawConn) expectNothing() error {
	c.out.Lock()
	defer c.out.Unlock()
	if c.expected = 0; c.gathered == nil {
		return nil
	}
	return c.sendGathered()
}

// gather is Write while more is expected.
func (c *rawConn) gather(record []byte) error {
	if c.gathered == nil {
		c.gathered = buffer.Get(c.expected + c.expected/16)
	}
	if c.gathered.B = append(c.gathered.B, record...); len(c.gathered.B) < c.expected {
		return nil
	}
	return c.sendGathered()
}

func (c *rawConn) sendGathered() error {
	batch := c.gathered
	defer batch.Release()
	c.gathered, c.expected = nil, 0
	_, err := c.write(batch.B)
	return err
}

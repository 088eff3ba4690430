// Package http2 is the HTTP/2 codec, both server and client.
//
// A connection has a reader and a writer, each a goroutine, and one lock. The reader
// never waits for a stream: it leaves DATA in the stream's queue, which flow control
// bounds. Senders append frames to one shared buffer, which the writer takes whole, so
// that the frames of many streams share a write.
//
// Cancelling a request takes the connection's lock. So nothing here uses a request's
// Lifetime, or calls a body, a Service or a ConnOwner, while it holds that lock.
package http2

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/socket"
)

// Preface is what a client sends first.
const Preface = http2.ClientPreface

const (
	frameHeaderSize = 9
	// maxFrameSize is the protocol's default, which we never exceed in either direction:
	// larger frames would only make other streams wait.
	maxFrameSize = 16 << 10
	maxStreamID  = 1<<31 - 1
)

// side is what differs between a server and a client. Its methods are called with the
// connection locked, except where they say otherwise.
type side interface {
	// Read fills the read buffer, without the lock.
	io.Reader
	// inspect sees a decoded block before headers does, without the lock.
	inspect(b *headerBlock)
	headers(b *headerBlock) error
	settingsChanged()
	peerGoingAway(lastID uint32, code http2.ErrCode)
	drain()
	// drainAcknowledged is called when the PING that follows a first GOAWAY is answered.
	drainAcknowledged()
	idleTimeout()
	// settle does, without the lock, what was put off by setting conn.unsettled.
	settle()
}

// conn is the part of a connection that servers and clients share.
type conn struct {
	sock net.Conn
	// wire is how sock is read and written.
	wire io.ReadWriter
	opts *codec.Options
	side side
	// framer reads on the reader's goroutine, and writes to out under mu.
	framer *http2.Framer

	// These belong to the reader.
	in          *input
	block       headerBlock
	emptyFrames uint32

	mu sync.Mutex
	// changed wakes those who wait for the connection as a whole, rather than for a stream.
	changed sync.Cond
	// streams holds those that are open or half closed.
	streams map[uint32]*stream
	// lastID is the highest stream that the client has opened, and lastAccepted the
	// highest of the peer's that we acted on.
	lastID, lastAccepted uint32
	// highestReset is the highest stream that we reset or ignored. Frames for closed
	// streams up to it may have been sent before the peer knew.
	highestReset uint32
	// active counts exchanges, which may begin before their stream and outlast it.
	active    int
	idleSince time.Time
	// draining is set once no further exchange can begin.
	draining  bool
	unsettled bool
	// err is why the connection ended, or nil while it has not.
	err error
	// aborted forbids any further waiting for the peer.
	aborted bool

	out     outbox
	encoder blockEncoder
	peer    peerSettings
	flow    connFlow
	guard   floodGuard
	clock   connClock
}

func (c *conn) init(sock net.Conn, opts *codec.Options, side side, maxHeaderBytes int) {
	c.sock, c.wire, c.opts, c.side = sock, socket.Batched(sock), opts, side
	c.in = &input{source: side, lender: socket.LenderOf(sock)}
	c.framer = http2.NewFramer(&c.out, c.in)
	c.framer.SetMaxReadFrameSize(maxFrameSize)
	c.changed.L, c.out.ready.L = &c.mu, &c.mu
	c.streams = make(map[uint32]*stream)
	c.idleSince = time.Now()
	c.block.init(opts, maxHeaderBytes)
	c.encoder.init(opts.HTTP2.HPACKTableSize)
	c.peer = defaultPeerSettings()
	c.flow = newConnFlow(&opts.HTTP2)
	c.guard = newFloodGuard()
}

// run carries the connection until read, or anything else, ends it and the last frames
// are written. It leaves the socket open.
func (c *conn) run(read func() error) {
	var writer sync.WaitGroup
	writer.Go(c.writeLoop)
	c.mu.Lock()
	c.startClock()
	c.mu.Unlock()

	err := c.opts.Panics.Do(read)

	c.mu.Lock()
	if c.out.err != nil && isTimeout(err) {
		err = c.out.err
	}
	c.stop(err)
	c.mu.Unlock()
	c.side.settle()
	writer.Wait()
}

// stop ends the connection and its streams. The reader then finishes the job.
func (c *conn) stop(cause error) {
	if c.err != nil {
		return
	}
	var breach *connError
	if errors.As(cause, &breach) {
		c.queueGoAway(c.lastAccepted, breach.code, breach.reason)
	}
	c.err, c.draining = cause, true
	for _, s := range c.streams {
		s.fail(&connLost{cause})
	}
	c.clock.stop()
	c.changed.Broadcast()
	c.out.ready.Signal()
	now := time.Now()
	_ = c.sock.SetReadDeadline(now)
	_ = c.sock.SetWriteDeadline(now.Add(codec.FinalReplyGrace))
}

// abort is stop without regard for what is still to be written.
func (c *conn) abort(cause error) {
	c.stop(cause)
	c.aborted = true
	_ = c.sock.SetDeadline(time.Now())
}

// stopIfDrained ends a draining connection that has nothing left to do.
func (c *conn) stopIfDrained() {
	if c.draining && c.active == 0 && len(c.streams) == 0 && c.out.isFlushed() {
		c.stop(errDrained)
	}
}

func (c *conn) exchangeEnded() {
	if c.active--; c.active == 0 {
		c.idleSince = time.Now()
		c.changed.Broadcast()
		c.stopIfDrained()
	}
}

// awaitPeerClose gives the peer time to read our last frames. Closing a socket that has
// unread input resets it, and they would be lost.
func (c *conn) awaitPeerClose() {
	c.mu.Lock()
	wait := c.opts.DelayedClose > 0 && !c.aborted && c.out.err == nil
	if wait {
		_ = c.sock.SetReadDeadline(time.Now().Add(c.opts.DelayedClose))
	}
	c.mu.Unlock()
	if !wait {
		return
	}
	if half, ok := c.sock.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
	_, _ = io.Copy(io.Discard, c.sock)
}

// isUnopened reports whether a stream is idle. Servers open none, since we allow no push.
func (c *conn) isUnopened(id uint32) bool { return id%2 == 0 || id > c.lastID }

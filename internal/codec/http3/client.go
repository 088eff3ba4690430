package http3

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
)

// client is the client's side of a connection.
type client struct {
	session
	owner codec.ConnOwner
	// stopping ends when we have no more use for the connection, and closing when it must not linger.
	stopping, closing context.Context
	stop, close       context.CancelFunc
	// streams counts each reservation until its owner has been told of its end.
	streams sync.WaitGroup
	// proven is set once the upstream has answered anything.
	proven atomic.Bool

	mu               sync.Mutex
	active, requests int
	// reserved are the streams that wait for their RoundTrip.
	reserved []*quic.Stream
	// spare is a stream that the upstream allowed after we had run out.
	spare          *quic.Stream
	awaitingCredit bool
	calls          map[*call]struct{}
	draining       bool
	// refusedFrom is the ID in the upstream's latest GOAWAY.
	refusedFrom uint64
	idleAlarm   *time.Timer
	// lingerUntil gives the last bytes of a tunnel time to arrive.
	lingerUntil time.Time
}

// NewClient starts the client's side of conn, which [Of] must know.
func NewClient(conn net.Conn, opts *codec.Options, owner codec.ConnOwner) codec.ClientConn {
	c := &client{
		session: session{Conn: Of(conn), opts: opts, settled: make(chan struct{})},
		owner:   owner, calls: make(map[*call]struct{}), refusedFrom: maxRequestID,
	}
	c.peerGoingAway = c.goAwayReceived
	c.closing, c.close = context.WithCancel(context.Background())
	c.stopping, c.stop = context.WithCancel(c.closing)
	c.idleAlarm = newAlarm(opts.IdleTimeout, c.Drain)
	go c.run(conn)
	return c
}

func (c *client) run(conn net.Conn) {
	defer c.close()
	defer stopAlarm(c.idleAlarm)
	defer stopAlarm(newAlarm(c.opts.MaxDuration, c.Drain))
	c.start(nil)
	c.await(c.stopping.Done())

	c.mu.Lock()
	c.draining = true
	lingering, cancel := context.WithDeadline(c.closing, c.lingerUntil)
	c.mu.Unlock()
	c.await(lingering.Done())
	cancel()

	_ = conn.Close()
	c.tasks.Wait()
	c.owner.CapacityChanged()
	c.streams.Wait()
	err := c.whyClosed()
	if orderly, byPeer := closedInOrder(err); orderly && byPeer {
		err = io.EOF
	} else if orderly {
		err = nil
	}
	c.owner.Closed(err)
}

// Reserve implements codec.ClientConn.
func (c *client) Reserve() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draining || c.closing.Err() != nil || c.active >= int(c.opts.HTTP3.QUIC.MaxStreams) {
		return false
	}
	stream := c.openStream()
	if stream == nil {
		return false
	}
	c.reserved = append(c.reserved, stream)
	c.streams.Add(1)
	if c.active++; c.active == 1 {
		stopAlarm(c.idleAlarm)
	}
	c.requests++
	c.draining = c.requests == c.opts.MaxRequests
	return true
}

// openStream returns nil if the upstream allows no more for now, and tells the owner when it does.
func (c *client) openStream() *quic.Stream {
	if stream := c.spare; stream != nil || c.awaitingCredit {
		c.spare = nil
		return stream
	}
	stream, err := c.quic.OpenStream()
	if _, limited := errors.AsType[*quic.StreamLimitReachedError](err); limited {
		c.awaitingCredit = true
		c.tasks.Go(c.awaitCredit)
	}
	return stream
}

func (c *client) awaitCredit() {
	stream, err := c.quic.OpenStreamSync(context.Background())
	if err != nil {
		return
	}
	c.mu.Lock()
	c.spare, c.awaitingCredit = stream, false
	c.mu.Unlock()
	c.owner.CapacityChanged()
}

// begin gives k a reserved stream, and reports whether the upstream would still serve it.
func (c *client) begin(k *call) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	k.stream, c.reserved = c.reserved[0], c.reserved[1:]
	c.calls[k] = struct{}{}
	return uint64(k.stream.StreamID()) < c.refusedFrom
}

// end frees k's room, and tells the owner.
func (c *client) end(k *call, wasTunnel bool) {
	defer c.streams.Done()
	defer c.owner.StreamEnded()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.calls, k)
	if wasTunnel {
		c.lingerUntil = time.Now().Add(c.opts.DelayedClose)
	}
	switch c.active--; {
	case c.active > 0:
	case c.draining:
		c.stop()
	case c.idleAlarm != nil:
		c.idleAlarm.Reset(c.opts.IdleTimeout)
	}
}

// Drain implements codec.ClientConn.
func (c *client) Drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draining = true; c.active == 0 {
		c.stop()
	}
}

// Close implements codec.ClientConn.
func (c *client) Close() { c.close() }

func (c *client) goAwayReceived(id uint64) error {
	c.mu.Lock()
	if id%streamIDStep != 0 || id > c.refusedFrom {
		c.mu.Unlock()
		return &connError{codeIDError, "GOAWAY names an invalid stream"}
	}
	c.refusedFrom, c.draining = id, true
	for k := range c.calls {
		if uint64(k.stream.StreamID()) >= id {
			k.Abort(errGoingAway)
		}
	}
	c.mu.Unlock()
	c.Drain()
	c.owner.CapacityChanged()
	return nil
}

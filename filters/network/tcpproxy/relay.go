package tcpproxy

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// A flow's buffer is small while it trickles, and grows while reads fill it.
	minBuffer = 2 << 10
	maxBuffer = 128 << 10
	// lingerTime is how long a peer has to take its last bytes, if it goes on sending to
	// one that has closed.
	lingerTime = time.Second
)

// flow is one direction of a relay.
type flow struct {
	from, to net.Conn
	// own and total count the bytes, for the connection and for the filter.
	own   *atomic.Int64
	total *stats.Counter

	life     *message.Lifetime
	opposite *flow
	// lingerVotes reaches 2 when to has closed, and all that it sent has been passed on.
	lingerVotes atomic.Int32
}

// relay runs two opposite flows until both have ended. A failure of either cancels life,
// and cancelling life closes both connections.
func relay(life *message.Lifetime, up, down *flow) {
	up.life, up.opposite = life, down
	down.life, down.opposite = life, up
	ends := &endpoints{up.from, up.to}
	if cause := life.Watch(ends); cause != nil {
		ends.Abort(cause)
		return
	}
	var other sync.WaitGroup
	other.Go(down.run)
	up.run()
	other.Wait()
	_ = life.Unwatch(ends)
}

// endpoints are the two connections of a relay.
type endpoints [2]net.Conn

// Abort resets both connections, so that neither peer takes what it has for all there
// was. A connection that was merely idle is closed in the ordinary way, by its owner.
func (e *endpoints) Abort(cause error) {
	for _, conn := range e {
		if errors.Is(cause, message.IdleTimeout) {
			_ = conn.SetReadDeadline(socket.LongAgo())
			_ = conn.SetWriteDeadline(socket.LongAgo())
		} else {
			socket.Reset(conn)
		}
	}
}

func (f *flow) run() {
	buf := buffer.Get(minBuffer)
	defer func() { buf.Release() }()
	for {
		room := buf.B[:cap(buf.B)]
		n, err := f.from.Read(room)
		if n > 0 && !f.write(room[:n]) {
			f.discard(room)
			return
		}
		if err != nil {
			f.end(err)
			return
		}
		if size := nextSize(len(room), n); size != len(room) {
			buf.Release()
			buf = buffer.Get(size)
		}
	}
}

func nextSize(size, filled int) int {
	switch {
	case filled == size:
		return min(size*4, maxBuffer)
	case filled < size/16:
		return max(size/16, minBuffer)
	}
	return size
}

func (f *flow) write(data []byte) bool {
	f.life.Touch()
	n, err := f.to.Write(data)
	f.own.Add(int64(n))
	f.total.Add(uint64(n))
	// EPIPE, unlike ECONNRESET, comes from a peer that had first ended its own output in
	// good order. The opposite flow may still be passing that on.
	if err != nil && !errors.Is(err, syscall.EPIPE) {
		f.life.Cancel(err)
		socket.Reset(f.to) // Even if the cause was idleness, bytes were lost.
	}
	return err == nil
}

// discard drops what can no longer be delivered. Closing with input unread would send a
// reset, and with it lose the end of the opposite flow.
func (f *flow) discard(scratch []byte) {
	f.voteToLinger()
	for f.life.Err() == nil {
		if _, err := f.from.Read(scratch); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			f.life.Cancel(err)
		}
	}
}

func (f *flow) voteToLinger() {
	if f.lingerVotes.Add(1) == 2 {
		_ = f.from.SetReadDeadline(time.Now().Add(lingerTime))
	}
}

// end passes on the end of input, whether orderly or not.
func (f *flow) end(err error) {
	if !errors.Is(err, io.EOF) {
		f.life.Cancel(err)
		return
	}
	if f.life.Err() == nil {
		_ = socket.CloseWrite(f.to) // If the peer is gone, the opposite flow will find that out.
	}
	f.opposite.voteToLinger()
}

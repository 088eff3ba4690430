package relay

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/socket"
)

// Conns relays between two connections until both directions have ended. A failure of
// either cancels life, cancelling life ends the relay, and traffic puts off its idle
// timeout. The caller closes both connections afterwards. A panic in either direction is passed on to it.
//
// For a [message.Conn], pass the connection that it embeds.
func Conns(life *message.Lifetime, client, upstream net.Conn, meters Meters) {
	up := &flow{from: client, to: upstream, meter: meters.Received, life: life}
	down := &flow{from: upstream, to: client, meter: meters.Sent, life: life, opposite: up}
	up.opposite = down
	ends := &endpoints{client, upstream}
	if cause := life.Watch(ends); cause != nil {
		ends.Abort(cause)
		return
	}
	var other sync.WaitGroup
	other.Go(down.runOrCancel)
	up.runOrCancel()
	other.Wait()
	_ = life.Unwatch(ends)
	if fault := cmp.Or(up.fault, down.fault); fault != nil {
		panic(fault)
	}
}

// endpoints are the connections of a relay.
type endpoints []net.Conn

// Abort resets the connections, so that no peer takes what it has for all there was.
// A connection that was merely idle is closed in the ordinary way, by its owner.
func (e *endpoints) Abort(cause error) {
	for _, conn := range *e {
		if errors.Is(cause, message.IdleTimeout) {
			_ = conn.SetReadDeadline(socket.LongAgo())
			_ = conn.SetWriteDeadline(socket.LongAgo())
		} else {
			socket.Reset(conn)
		}
	}
}

// flow is one direction of a relay.
type flow struct {
	from, to net.Conn
	meter    Meter
	life     *message.Lifetime
	opposite *flow
	// copies is set once splicing has proved impossible.
	copies bool
	// lingerVotes reaches 2 when to has closed, and all that it sent has been passed on.
	lingerVotes atomic.Int32
	fault       error
}

func (f *flow) runOrCancel() {
	if f.fault = panics.Catch(f.run); f.fault != nil {
		f.life.Cancel(f.fault)
	}
}

func (f *flow) run() {
	in, out := newReader(f.life, f.from), socket.Batched(f.to)
	defer in.release()
	for {
		chunk, err := in.next()
		delivered := true
		if len(chunk) > 0 {
			f.life.Touch()
			delivered = f.account(out.Write(chunk))
		}
		if delivered && err == nil && in.size == maxBuffer && !f.copies {
			delivered = f.splice(&in)
		}
		if !delivered {
			_ = in.setLease(false) // discard looks for cancellation itself.
			f.discard()
			return
		}
		if err != nil {
			f.end(err)
			return
		}
	}
}

// splice leaves a bulk transfer to the kernel for the length of a lease, so that an idle
// connection holds no pipe. It reports whether all that it took was delivered.
func (f *flow) splice(in *reader) (delivered bool) {
	pipe := socket.NewSplice(f.from, f.to)
	if f.copies = pipe == nil; f.copies {
		return true
	}
	defer pipe.Close()
	in.release()
	in.size = minBuffer
	delivered = true
	for cause := in.setLease(true); cause == nil && delivered && pipe.Fill(); {
		f.life.Touch()
		delivered = f.account(pipe.Drain())
	}
	if in.setLease(false) != nil {
		_ = f.from.SetReadDeadline(socket.LongAgo()) // It was that before the lease.
	}
	return delivered
}

// account takes the outcome of a write, and reports whether it succeeded.
func (f *flow) account(n int, err error) bool {
	f.meter.count(n)
	if err != nil && !peerLeft(err) {
		f.life.Cancel(err)
		socket.Reset(f.to) // Even if the cause was idleness, bytes were lost.
	}
	return err == nil
}

// discard drops what can no longer be delivered. Closing with input unread would send a
// reset, and with it lose the end of the opposite flow.
func (f *flow) discard() {
	const scratchSize = 16 << 10
	scratch := make([]byte, scratchSize)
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

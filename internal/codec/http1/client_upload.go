package http1

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/socket"
)

// upload sends a request's body while the response is awaited and read. It refers to
// neither the request nor the exchange, since it may be left waiting for the body after
// both are gone. It then ends with the body, which the downstream exchange's end fails.
type upload struct {
	conn    net.Conn
	opts    *codec.Options
	out     writer
	encoder encoder
	// bodyEnded is set once nothing but writing is left to do.
	bodyEnded atomic.Bool
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// startUpload takes over from an encoder that has stopped short of the body's end.
func (x *exchange) startUpload(from encoder) {
	u := &upload{conn: x.client.conn, opts: x.client.opts, out: x.out, encoder: from, done: make(chan struct{})}
	u.encoder.out, u.encoder.sharedEnded = &u.out, &u.bodyEnded
	u.bodyEnded.Store(from.ended)
	x.upload, x.out.buf, x.sent, x.bodyTouched = u, nil, true, true
	go u.run()
}

func (u *upload) run() {
	u.err = u.opts.Panics.Do(u.encoder.run)
	u.out.discard()
	if u.err == nil && u.encoder.framing == byClose {
		_ = socket.CloseWrite(u.conn) // if the connection is broken, its reader will say so
	}
	u.opts.CloseBody(u.encoder.body)
	close(u.done)
	if u.bodyError() != nil {
		socket.Reset(u.conn)
	}
}

func (u *upload) finished() bool {
	select {
	case <-u.done:
		return true
	default:
		return false
	}
}

// bodyError returns what stopped the upload, unless that was the connection.
func (u *upload) bodyError() error {
	if !u.finished() || u.out.err != nil {
		return nil
	}
	return u.err
}

// settle reports whether the whole body was sent, now that the response has ended.
//
// A response can overtake the return of the very write that prompted it. An expired
// deadline leaves that write its success, and fails one that the peer is not reading.
// A tunnel's peer is still reading, so its last write is given time.
func (u *upload) settle(tunnel bool) bool {
	if !u.finished() {
		if !u.bodyEnded.Load() {
			return false
		}
		deadline := socket.LongAgo()
		if tunnel {
			deadline = time.Now().Add(codec.FinalReplyGrace)
		}
		setWriteDeadline(u.conn, deadline)
		<-u.done
		setWriteDeadline(u.conn, time.Time{})
	}
	return u.err == nil
}

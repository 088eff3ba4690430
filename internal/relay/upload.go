package relay

import (
	"context"
	"net"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

// upload is the body of a request for a tunnel: nothing until it is started, and then
// what the client sends.
type upload struct {
	life *message.Lifetime
	// abandoned ends with the request, which may be before life does.
	abandoned context.Context
	// started is closed once body and unwanted are set.
	started chan struct{}
	body    message.Body
	// unwanted takes the client's input if the upstream stops doing so.
	unwanted *flow
	// done is closed once the client's input needs no more attention.
	done chan struct{}

	// These belong to the consumer.
	reading, ended bool
}

func (u *upload) start(client net.Conn, meter Meter) {
	u.body, u.unwanted = newBody(u.life, client, meter), &flow{from: client, life: u.life}
	close(u.started)
}

func (u *upload) awaitStart() bool {
	if !u.reading {
		select {
		case <-u.started:
			u.reading = true
		case <-u.abandoned.Done():
		}
	}
	return u.reading
}

func (u *upload) Next() ([]byte, error) {
	if !u.awaitStart() {
		return nil, context.Cause(u.abandoned)
	}
	chunk, err := u.body.Next()
	if u.ended = err != nil; u.ended && !bodyedit.IsEnd(err) {
		u.life.Cancel(err)
	}
	return chunk, err
}

func (u *upload) Ready() bool { return u.reading && u.body.Ready() }

func (*upload) Trailer() *message.Header { return nil }

// Close is the consumer's word that it has passed on all that it will.
func (u *upload) Close() {
	if u.reading {
		u.body.Close()
	}
	if u.ended {
		close(u.done)
		return
	}
	// The goroutine ends with the request or with life, and Relay waits for it.
	go func() {
		defer close(u.done)
		if u.awaitStart() {
			u.unwanted.discard()
		}
	}()
}

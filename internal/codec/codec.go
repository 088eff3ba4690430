// Package codec says what the HTTP codecs below it have in common, so that the
// connection manager and the pools need not know which one they hold.
package codec

import (
	"time"

	"github.com/sendling/sendling/internal/message"
)

// Service is what a server codec hands the requests of one connection to. For each
// request the codec calls RoundTrip or Reject, writes the response, calls Finish, and
// closes the response, all on one goroutine.
//
// When RoundTrip fails, or the response's body does, the codec resets the stream.
type Service interface {
	message.Handler
	// Reject returns the reply to a request that must not be forwarded, of which req
	// holds whatever was understood. HTTP/2 may reset the stream instead of sending it.
	Reject(req *message.Request, why *BadRequest) *message.Response
	// Finish ends the exchange. resp is nil if there was none, and err is why it was
	// not sent in full.
	Finish(req *message.Request, resp *message.Response, err error)
}

// BadRequest is a client's breach of the protocol or of a limit. If the breach is in
// the body, it is the body's error and the cause of the request's cancellation.
type BadRequest struct {
	// Status, Body and Details are those of Envoy's local reply.
	Status        int
	Body, Details string
}

func (b *BadRequest) Error() string { return b.Details }

// FinalReplyGrace is how long a client has to take the reply to a request that was
// already cancelled, such as a 504, since no other deadline covers that.
const FinalReplyGrace = 5 * time.Second

// ServerConn is the server's side of one connection.
type ServerConn interface {
	// Serve returns once the connection has ended, and every exchange and goroutine
	// with it. The error is nil for an orderly end. The caller closes the socket, and
	// may do so earlier to stop Serve.
	Serve() error
	// Drain asks the client to go away, and lets requests under way finish. It does
	// not block, and may be called at any time and from any goroutine.
	Drain()
}

// ClientConn is the client's side of one connection. It enforces its own idle timeout,
// maximum duration and request count. Its methods are safe for concurrent use.
//
// Only RoundTrip calls the [ConnOwner] on its caller's goroutine, so the owner may call
// the other methods under its own lock.
type ClientConn interface {
	// Reserve claims room for one request, without blocking. It fails if the connection
	// is full, draining or closed. Each success is followed by one RoundTrip.
	Reserve() bool
	// RoundTrip fails with a *message.UpstreamError, with the cause of the request's
	// cancellation, or with the error of the request's body. So does the response's body.
	// If the cause is a panic, the request's room is freed whether or not the response is closed.
	message.Handler
	// Drain closes the connection once the requests under way end. It does not block.
	Drain()
	// Close ends the connection and its requests. It does not block.
	Close()
}

// ConnOwner hears from a [ClientConn], which holds none of its locks meanwhile.
type ConnOwner interface {
	// StreamEnded is called once for each RoundTrip, as soon as its room is free again.
	StreamEnded()
	// CapacityChanged is called when the peer raises or lowers its limit on streams,
	// or when the connection starts to refuse new ones for good.
	CapacityChanged()
	// Closed is called once and last, when the socket is closed and every stream has
	// ended. err is nil if we chose to close, and io.EOF if the peer did so in good order.
	Closed(err error)
}

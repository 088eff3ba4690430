package relay

import (
	"net"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// copyBody writes body, which may be nil, to conn, and then ends conn's output. It does not close
// the body. Cancelling life ends a write, but only cancelling the body's own request ends a wait for the body.
func copyBody(life *message.Lifetime, conn net.Conn, body message.Body, meter Meter) (bodyErr, writeErr error) {
	out := &interrupter{conn}
	if cause := life.Watch(out); cause != nil {
		return cause, nil
	}
	defer func() {
		if cause := life.Unwatch(out); cause != nil && writeErr != nil {
			bodyErr, writeErr = cause, nil
		}
	}()
	for output := socket.Batched(conn); body != nil; {
		chunk, end := body.Next()
		if len(chunk) > 0 {
			life.Touch()
			n, err := output.Write(chunk)
			if meter.count(n); err != nil {
				return nil, err
			}
		}
		if bodyedit.IsEnd(end) {
			break
		} else if end != nil {
			return end, nil
		}
	}
	_ = socket.CloseWrite(conn) // If the peer is gone, a read will find that out.
	return nil, nil
}

// interrupter ends a blocked write.
type interrupter struct{ conn net.Conn }

func (i *interrupter) Abort(error) { _ = i.conn.SetWriteDeadline(socket.LongAgo()) }

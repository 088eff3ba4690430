package cluster

import (
	"context"
	"net"
	"time"
)

// headStart is how long one address has before the next is tried too, as in RFC 8305.
const headStart = 250 * time.Millisecond

// dialFirst returns the first connection that opens, or else the first failure.
func (c *connector) dialFirst(ctx context.Context, to course) (winner net.Conn, failure error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type result struct {
		conn net.Conn
		err  error
	}
	results := make(chan result)
	untried, running := to.addresses, 0
	for {
		var next <-chan time.Time
		if len(untried) > 0 && winner == nil && (ctx.Err() == nil || running == 0 && failure == nil) {
			address := untried[0]
			go func() {
				conn, err := c.open(ctx, address, to)
				results <- result{conn, err}
			}()
			untried, running, next = untried[1:], running+1, time.After(headStart)
		}
		if running == 0 {
			return winner, failure
		}
		select {
		case <-next:
		case r := <-results:
			switch running--; {
			case r.err == nil && winner == nil:
				winner, failure = r.conn, nil
				cancel()
			case r.err == nil:
				_ = r.conn.Close()
			case winner == nil && failure == nil:
				failure = r.err
			}
		}
	}
}

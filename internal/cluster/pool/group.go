package pool

import (
	"context"
	"errors"
	"sync"

	"github.com/sendling/sendling/internal/message"
)

func errClosed() error {
	return &message.UpstreamError{Reason: message.LocalConnectFailure, Err: errors.New("the proxy is shutting down")}
}

// Group owns the dials and connections of many pools, including pools that were drained
// and forgotten while requests were still under way.
type Group struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	// mu orders each addition to members against Close.
	mu      sync.Mutex
	members sync.WaitGroup
}

// NewGroup returns an empty group.
func NewGroup() *Group {
	ctx, cancel := context.WithCancelCause(context.Background())
	return &Group{ctx: ctx, cancel: cancel}
}

// Close ends every dial and connection, and waits for them. A connection is over only
// when the responses that it carried are closed.
func (g *Group) Close() {
	g.mu.Lock()
	g.cancel(errClosed())
	g.mu.Unlock()
	g.members.Wait()
}

// join admits one connection, from its dial to its end, unless the group is closed.
func (g *Group) join() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ctx.Err() != nil {
		return false
	}
	g.members.Add(1)
	return true
}

func (g *Group) leave() { g.members.Done() }

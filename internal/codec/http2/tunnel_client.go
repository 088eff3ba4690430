package http2

import (
	"context"
	"errors"
	"net"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

var errNoStreams = errors.New("http2: the peer allows no streams")

// TunnelClient is the client's side of a connection that carries only tunnels. Its
// methods are safe for concurrent use, and only AwaitSettings and Connect block.
type TunnelClient struct{ client *client }

// NewTunnelClient returns the client's side of sock, which it owns. Its last act is to
// call closed, with none of its locks held.
func NewTunnelClient(sock net.Conn, opts *codec.Options, closed func()) *TunnelClient {
	return &TunnelClient{newClient(sock, opts, closeWatcher(closed))}
}

type closeWatcher func()

func (closeWatcher) StreamEnded()     {}
func (closeWatcher) CapacityChanged() {}
func (w closeWatcher) Closed(error)   { w() }

// AwaitSettings waits until the peer has stated its limits. In TLS 1.3 that is also the
// first sign that it has accepted our certificate.
func (t *TunnelClient) AwaitSettings(ctx context.Context) error {
	c := t.client
	defer context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.changed.Broadcast()
	})()
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch {
		case c.peer.received && c.capacity == 0:
			return errNoStreams
		case c.peer.received:
			return nil
		case c.err != nil:
			return c.err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		}
		c.changed.Wait()
	}
}

// Load is how a new tunnel would fare on a connection.
type Load uint8

// The loads, from best to worst.
const (
	Light Load = iota
	// Busy means that it would compete with bulk transfers.
	Busy
	// Stalled means that it could not send. Most peers withhold the connection's credit
	// for what their paused readers have not taken.
	Stalled
	// Ending means that the connection takes no more tunnels.
	Ending
)

// Load returns the connection's load at this moment.
func (t *TunnelClient) Load() Load {
	c := t.client
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.draining:
		return Ending
	case c.active == 0:
		return Light
	case c.flow.sendWindow <= 0:
		return Stalled
	case len(c.flow.line) > 0, c.flow.growthLeft < growthBudget*3/4:
		return Busy
	}
	for _, s := range c.streams {
		if s.sendWindow <= 0 && !s.sentEnd {
			return Busy // A few more like it could use up the connection's window.
		}
	}
	return Light
}

// Reserve claims room for one tunnel. Each success is followed by one Connect.
func (t *TunnelClient) Reserve() bool { return t.client.Reserve() }

// Drain closes the connection once its tunnels have ended.
func (t *TunnelClient) Drain() { t.client.Drain() }

// Close ends the connection and its tunnels.
func (t *TunnelClient) Close() { t.client.Close() }

// TunnelReply is the answer to a CONNECT.
type TunnelReply struct {
	Status int
	Header message.Header
	// Tunnel is nil unless the status is 2xx.
	Tunnel *Tunnel
}

// Connect asks for a tunnel, which outlives ctx. It fails with a *message.UpstreamError
// or with ctx's cause.
func (t *TunnelClient) Connect(ctx context.Context, authority string, header message.Header) (TunnelReply, error) {
	c := t.client
	k := c.newCall(&message.Request{Method: "CONNECT", Authority: authority, Header: header})
	k.staysOpen = true
	stop := context.AfterFunc(ctx, func() { k.Abort(context.Cause(ctx)) })
	resp, err := k.roundTrip()
	aborted := !stop()
	var reply TunnelReply
	if err == nil {
		reply = TunnelReply{Status: resp.Status, Header: resp.Header.Clone()}
		resp.Body = nil
		resp.Close()
	}
	if aborted {
		err = context.Cause(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil || !k.opensTunnel {
		k.reset(http2.ErrCodeCancel, message.ErrExchangeOver)
		k.closeBody()
		return reply, err
	}
	k.req = nil // It may hold a token.
	reply.Tunnel = newTunnel(&k.stream, http2.ErrCodeCancel, k.streamClosed)
	return reply, nil
}

package http2

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// call is one request and its response. It is the response's Body too.
type call struct {
	stream
	client *client
	// req is for the caller's goroutine. The others have copies of what they need.
	req             *message.Request
	method, upgrade string

	// replies holds the responses that RoundTrip has yet to take: any 1xx, then the final one.
	replies     []*message.Response
	firstReply  [1]*message.Response
	interims    int
	heard       bool
	opensTunnel bool
	// bodyTouched is set once the request's body may have been read.
	bodyTouched bool
	// reusedConn is set if the connection had answered another request before this one.
	reusedConn bool
	// staysOpen is set if a Tunnel will send, in place of the request's body.
	staysOpen bool
}

func (c *client) newCall(req *message.Request) *call {
	k := &call{client: c, req: req, method: req.Method, upgrade: req.Upgrade}
	k.init(&c.conn, k)
	k.tunnel, k.awaitingHeaders, k.replies = req.IsTunnel(), true, k.firstReply[:0]
	return k
}

// RoundTrip implements codec.ClientConn.
func (c *client) RoundTrip(req *message.Request) (*message.Response, error) {
	k := c.newCall(req)
	if cause := req.Watch(k); cause != nil {
		k.Abort(cause)
	}
	resp, err := k.roundTrip()
	if err != nil || resp.Body == nil {
		k.finish()
	}
	return resp, err
}

func (k *call) roundTrip() (*message.Response, error) {
	req := k.req
	if err := k.start(); err != nil {
		return nil, err
	}
	if req.Body != nil && !k.tunnel {
		k.startBody(req.Body)
	}
	for {
		resp, err := k.awaitReply()
		switch {
		case err != nil:
			return nil, err
		case resp.Status < 200 && resp.Status != 101:
			if req.Interim != nil {
				req.Interim(resp.Status, &resp.Header)
			}
			resp.Close()
			continue
		case k.opensTunnel:
			k.startTunnel(resp)
		}
		return resp, nil
	}
}

// start opens the stream and queues the request's headers.
func (k *call) start() error {
	c, req := k.client, k.req
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := k.awaitStart(); err != nil {
		k.reset(http2.ErrCodeCancel, err)
		return err
	}
	if keepalive := c.opts.HTTP2.Keepalive; keepalive.Timeout > 0 && keepalive.IdleInterval > 0 &&
		len(c.streams) == 0 && time.Since(c.idleSince) >= keepalive.IdleInterval {
		c.sendKeepalive()
	}
	c.lastID = (c.lastID + 1) | 1
	k.open(c.lastID)
	k.reusedConn, k.bodyTouched = c.proven, req.Body != nil && !k.tunnel
	k.encodeRequest()
	ended := req.Body == nil && !k.staysOpen
	c.queueHeaders(k.id, ended)
	if ended {
		k.endSending()
	}
	return nil
}

// awaitStart gives up the lock until the stream can be opened, or says why it never can.
func (k *call) awaitStart() error {
	c := k.client
	for {
		switch {
		case k.cancelled != nil:
			return k.cancelled
		case k.req.Body == nil && k.req.ContentLength > 0 && !k.tunnel:
			return &message.UpstreamError{Reason: message.LocalStreamReset, Err: section.ErrBodyLength}
		case c.peerLeft != nil:
			return &message.UpstreamError{Reason: message.RefusedStream, Replayable: true, Err: errGoingAway}
		case c.err != nil:
			return &message.UpstreamError{Reason: reasonForLoss(c.err), Replayable: true, Err: c.err}
		case len(c.streams) >= c.capacity:
			return &message.UpstreamError{Reason: message.RefusedStream, Replayable: true, Err: errStreamLimit}
		case !c.peer.received && (k.upgrade != "" || len(c.streams) >= streamsBeforeSettings):
		case k.upgrade != "" && !c.peer.extendedConnect:
			return &message.UpstreamError{Reason: message.LocalStreamReset, Err: errNoUpgrades}
		case c.out.size() < headerBacklog:
			return nil
		}
		c.changed.Wait()
	}
}

func (k *call) encodeRequest() {
	req, e := k.req, &k.conn.encoder
	if k.tunnel {
		e.indexed(":method", "CONNECT")
	} else {
		e.indexed(":method", req.Method)
		k.toSend = req.ContentLength
	}
	if req.Authority != "" {
		e.indexed(":authority", req.Authority)
	}
	if k.upgrade != "" {
		e.indexed(":protocol", k.upgrade)
	}
	if !k.tunnel || k.upgrade != "" {
		e.indexed(":scheme", cmp.Or(req.Scheme, k.client.scheme))
		e.path(cmp.Or(req.SentPath(), "/"), req.AddSecrets != nil)
	}
	e.header(&req.Header)
	e.contentLength(k.toSend)
}

// startBody sends a small body that is at hand, and leaves any other to a goroutine.
// That ends with the body, which the request's own codec ends with the exchange.
func (k *call) startBody(body message.Body) {
	first := k.pull(body, false)
	if !first.isEmpty() {
		k.conn.mu.Lock()
		k.offer(&first)
		k.conn.mu.Unlock()
	}
	if k.sentEnd {
		body.Close()
	} else {
		go k.pump(body, first)
	}
}

func (k *call) startTunnel(resp *message.Response) {
	section.AnswerWebSocketKey(k.req, resp)
	if k.req.Body != nil {
		go k.pump(k.req.Body, part{})
	}
}

// pump closes the body when it is done, which tells a tunnel's server that this half is
// over, and lets any server reuse the request.
func (k *call) pump(body message.Body, first part) {
	defer k.conn.opts.CloseBody(body)
	defer k.client.settle()
	err := k.sendBody(body, first)
	if err == nil {
		return
	}
	if errors.Is(err, section.ErrBodyLength) {
		err = &message.UpstreamError{Reason: message.LocalStreamReset, Sent: true, Err: err}
	}
	k.conn.mu.Lock()
	if !k.closed && !k.recvEnded {
		k.readErr = err
	}
	k.reset(k.abortCode(), err)
	k.conn.mu.Unlock()
}

func (k *call) carriesTCP() bool { return k.opensTunnel && k.upgrade == "" }

// abortCode is not CANCEL for a tunnel, whose peer may take that for an orderly end.
func (k *call) abortCode() http2.ErrCode {
	if k.carriesTCP() {
		return http2.ErrCodeConnect
	}
	return http2.ErrCodeCancel
}

// finish ends the exchange on the caller's goroutine.
func (k *call) finish() {
	_ = k.req.Unwatch(k)
	c := k.client
	c.mu.Lock()
	complete := k.recvEnded && k.readErr == nil && len(k.chunks) == 0
	k.closeBody()
	if k.opensTunnel && complete && !k.closed {
		// The request's end may be on its way to the pump, and a reset could make the
		// upstream drop what came before it.
		c.setAlarm(&k.deadline, codec.FinalReplyGrace, func() { k.giveUp(http2.ErrCodeCancel, message.ErrExchangeOver) })
	} else {
		k.reset(k.abortCode(), message.ErrExchangeOver)
	}
	c.mu.Unlock()
	c.settle()
}

// Close implements message.Body.
func (k *call) Close() { k.finish() }

// Abort implements message.Aborter.
func (k *call) Abort(cause error) {
	k.conn.mu.Lock()
	defer k.conn.mu.Unlock()
	k.giveUp(k.abortCode(), cause)
}

// giveUp is for goroutines that may not call the owner.
func (k *call) giveUp(code http2.ErrCode, cause error) {
	if !k.closed {
		k.reset(code, cause)
		k.client.tellers.Go(k.client.settle)
	}
	k.cancel(cause)
}

func (k *call) streamClosed() {
	c := k.client
	c.news.streamsEnded++
	c.unsettled = true
	if c.draining && c.active == 1 {
		c.sayGoodbye()
	}
	c.exchangeEnded()
}

func (*call) received(int) {}
func (*call) sent(int)     {}
func (*call) progressed()  {}

package pool

import (
	"errors"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
)

// RoundTrip sends req on a connection for key, which it records in req.Info.Upstream.
// A request that the upstream cannot have acted on is replayed on another connection.
func (p *Pool) RoundTrip(req *message.Request, key Key) (*message.Response, error) {
	var kept *replay.Recording
	body := req.Body
	defer func() {
		if kept != nil {
			req.Body = body
			kept.Stop()
		}
	}()
	for replays := 0; ; replays++ {
		// Whatever spoiled the earlier connections may have spoiled every pooled one,
		// so the last try has a new connection to itself.
		last := replays == maxReplays
		c, err := p.acquire(req, laneKey{Key: key, singleUse: last})
		if err != nil {
			return nil, err
		}
		if c.http2 && kept == nil && body != nil && !req.IsTunnel() {
			kept = replay.Record(body, maxKeptBody, func() {})
			req.Body = kept.Replay()
		}
		resp, err := c.roundTrip(req)
		if err == nil {
			return resp, nil
		}
		failure, ok := errors.AsType[*message.UpstreamError](err)
		if !ok || last || !readyForReplay(req, kept, failure) {
			return nil, err
		}
		p.cfg.Stats.replays.Inc()
		// A connection that refuses a stream may merely be full. If it is going away, it
		// takes no more by itself.
		if failure.Reason != message.RefusedStream {
			p.mu.Lock()
			c.retire()
			c.lane.advance()
			p.mu.Unlock()
		}
	}
}

// maxKeptBody is how much of a body may have been read for its request to be replayed. An
// HTTP/2 upstream refuses a stream only when the body is already on its way.
const maxKeptBody = 256 << 10

// readyForReplay reports whether req is safe to send again, and if so leaves its body at the start.
func readyForReplay(req *message.Request, kept *replay.Recording, failure *message.UpstreamError) bool {
	if failure.Replayable || kept == nil || failure.Reason != message.RefusedStream {
		return failure.Replayable
	}
	if !kept.Rewind() {
		return false
	}
	req.Body = kept.Replay()
	return true
}

// acquire returns a connection with room reserved for req.
func (p *Pool) acquire(req *message.Request, key laneKey) (*conn, error) {
	p.mu.Lock()
	l := p.laneFor(key)
	c, err := l.reserve()
	if c != nil || err != nil {
		l.preconnect()
		p.mu.Unlock()
		return c, err
	}
	w, err := l.enqueue()
	l.preconnect()
	p.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return l.await(req.Context(), w)
}

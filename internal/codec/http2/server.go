package http2

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// server is the server's side of a connection.
type server struct {
	conn
	service codec.Service
	// abandoned ends a while after the connection, for tunnels that are still passing on
	// what they received in full.
	abandoned context.Context
	abandon   context.CancelFunc

	// next is where the next request goes. It belongs to the reader.
	next *serverExchange

	// The connection's lock guards the rest.
	workers  workerPool
	requests int
	resets   codec.Budget
	// toCancel holds the exchanges that have failed, until the lock is given up.
	toCancel []*serverExchange
	// warned is set once the first of the two GOAWAY frames is queued.
	warned                  bool
	drainAlarm, headerAlarm alarm
}

// NewServer returns the server's side of sock, from which preread was already taken.
func NewServer(sock net.Conn, preread []byte, opts *codec.Options, service codec.Service) codec.ServerConn {
	s := &server{service: service, resets: codec.NewResetBudget(opts.HTTP2.MaxConcurrentStreams)}
	s.abandoned, s.abandon = context.WithCancel(context.Background())
	s.init(sock, opts, s, opts.MaxRequestHeaderBytes)
	s.in.unread = preread
	settings := []http2.Setting{{ID: http2.SettingMaxConcurrentStreams, Val: opts.HTTP2.MaxConcurrentStreams}}
	if opts.HTTP2.AllowConnect {
		settings = append(settings, http2.Setting{ID: http2.SettingEnableConnectProtocol, Val: 1})
	}
	s.queueSettings(settings...)
	return s
}

// Serve implements codec.ServerConn.
func (s *server) Serve() error {
	s.run(s.readClient)
	grace := time.AfterFunc(codec.FinalReplyGrace, s.abandon)
	defer grace.Stop()

	s.mu.Lock()
	err := s.err
	s.drainAlarm.stop()
	s.dismissWorkers(len(s.workers.idle))
	s.workers.trim.stop()
	s.mu.Unlock()

	if _, breach := errors.AsType[*connError](err); breach || errors.Is(err, errDrained) {
		s.awaitPeerClose()
	}
	s.workers.all.Wait()
	s.next.drop()
	if errors.Is(err, errDrained) || errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (s *server) readClient() error {
	preface, err := s.in.take(len(Preface))
	switch {
	case string(preface) != Preface[:len(preface)]:
		return protocolError("the client did not send the HTTP/2 preface")
	case err != nil:
		return err
	}
	return s.readLoop()
}

// Read fills the read buffer, under the header timeouts if it is within a request's headers.
func (s *server) Read(p []byte) (int, error) {
	if s.block.incomplete && s.opensStream(s.block.id) {
		if wait, why := s.headerTimeout(); why != nil {
			return s.readWithin(p, wait, why)
		}
	}
	return s.wire.Read(p)
}

func (s *server) headerTimeout() (time.Duration, *codec.BadRequest) {
	if s.block.firstPause.IsZero() {
		s.block.firstPause = time.Now()
	}
	whole, pause := s.opts.RequestHeadersTimeout, s.opts.StreamIdleTimeout
	if left := whole - time.Since(s.block.firstPause); whole > 0 && (pause == 0 || left <= pause) {
		return left, &codec.BadRequest{Status: 408, Body: "request header timeout", Details: "request_header_timeout"}
	}
	if pause > 0 {
		return pause, &codec.BadRequest{Status: 408, Body: "stream timeout", Details: "stream_idle_timeout"}
	}
	return 0, nil
}

// readWithin rejects the request if the read takes too long. No other frame can arrive
// until its headers end, so the connection is then drained.
func (s *server) readWithin(p []byte, wait time.Duration, why *codec.BadRequest) (int, error) {
	e := s.nextExchange()
	s.mu.Lock()
	s.setAlarm(&s.headerAlarm, wait, func() {
		e.req.Info.Start, e.req.Info.Protocol, e.rejection = s.block.firstPause, message.HTTP2, why
		s.admit(s.block.id, false)
		s.goAway()
	})
	s.mu.Unlock()
	n, err := s.wire.Read(p)
	s.mu.Lock()
	s.headerAlarm.stop()
	s.mu.Unlock()
	return n, err
}

// opensStream may be called by the reader without the lock, since lastID changes only
// on its goroutine or within readWithin.
func (s *server) opensStream(id uint32) bool { return id%2 == 1 && id > s.lastID }

func (s *server) nextExchange() *serverExchange {
	switch {
	case s.next == nil:
		s.next = newServerExchange(s)
	case !s.next.req.Info.Start.IsZero():
		s.next.renew() // Its request was refused.
	}
	return s.next
}

func (s *server) inspect(b *headerBlock) {
	if s.opensStream(b.id) {
		s.nextExchange().parse(b)
	}
}

func (s *server) headers(b *headerBlock) error {
	if s.opensStream(b.id) {
		s.admit(b.id, b.endStream)
		return nil
	}
	if stream := s.streams[b.id]; stream != nil {
		stream.receiveTrailers(b)
		return nil
	}
	return s.headersWithoutStream(b.id)
}

// admit starts the exchange in s.next, if there is room for it.
func (s *server) admit(id uint32, ended bool) {
	s.lastID = id
	switch {
	case s.draining:
		s.highestReset = id // Our GOAWAY has told the client that we ignore it.
		s.countChatter()
		return
	case uint32(len(s.streams)) >= s.opts.HTTP2.MaxConcurrentStreams || s.isBackedUp():
		s.refuse(id, http2.ErrCodeRefusedStream)
		return
	}
	e := s.next
	s.lastAccepted = id
	s.active++
	e.open(id)
	e.recvEnded = ended
	if e.malformed != noViolation {
		e.punish(e.malformed)
	}
	s.next = s.dispatch(e)
	if s.requests++; s.requests == s.opts.MaxRequests {
		s.drain()
	}
}

func (s *server) settle() {
	s.mu.Lock()
	failed := s.toCancel
	s.toCancel = nil
	s.mu.Unlock()
	for _, e := range failed {
		e.req.Cancel(e.err)
	}
}

// Drain implements codec.ServerConn.
func (s *server) Drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drain()
}

// drain sends a GOAWAY that refuses nothing, since requests may be on their way. They
// have all arrived by the time that the PING behind it is answered.
func (s *server) drain() {
	if s.warned || s.draining {
		return
	}
	s.warned = true
	s.queueGoAway(maxStreamID, http2.ErrCodeNo, "")
	s.queuePing(drainPing)
	if s.opts.DrainTimeout > 0 {
		s.setAlarm(&s.drainAlarm, s.opts.DrainTimeout, s.goAway)
	}
}

func (s *server) drainAcknowledged() {
	if s.warned {
		s.goAway()
	}
}

// goAway refuses further streams. The writer ends the connection once the rest are done.
func (s *server) goAway() {
	if !s.draining {
		s.draining = true
		s.queueGoAway(s.lastAccepted, http2.ErrCodeNo, "")
	}
}

func (s *server) idleTimeout() {
	if s.peer.received && !s.warned && !s.draining {
		s.drain()
		return
	}
	s.goAway()
	s.stop(errDrained)
}

func (s *server) peerGoingAway(uint32, http2.ErrCode) { s.goAway() }

func (*server) settingsChanged() {}

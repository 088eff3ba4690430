package http3

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sendling/sendling/internal/codec"
)

const (
	// The IDs of a client's request streams are this far apart.
	streamIDStep = 4
	maxRequestID = quicvarint.Max &^ (streamIDStep - 1)
)

// server is the server's side of a connection.
type server struct {
	session
	service codec.Service
	// drainAsked is closed by drain.
	drainAsked chan struct{}
	drain      func()

	mu               sync.Mutex
	active, requests int
	idleSince        time.Time
	idleAlarm        *time.Timer
	resets           codec.Budget
	// nextID follows the last request that was accepted.
	nextID uint64
	// finished is nil until further requests are refused, and is closed when the last has ended.
	finished chan struct{}
}

// NewServer returns the server's side of conn, which [Of] must know. Nothing can have been read from it.
func NewServer(conn net.Conn, _ []byte, opts *codec.Options, service codec.Service) codec.ServerConn {
	s := &server{session: session{Conn: Of(conn), opts: opts, settled: make(chan struct{})}, service: service, drainAsked: make(chan struct{})}
	s.resets = codec.NewResetBudget(opts.HTTP3.QUIC.MaxStreams)
	s.drain = sync.OnceFunc(func() { close(s.drainAsked) })
	return s
}

// Drain implements codec.ServerConn.
func (s *server) Drain() { s.drain() }

// Serve implements codec.ServerConn.
func (s *server) Serve() error {
	s.idleAlarm = newAlarm(s.opts.IdleTimeout, s.drain)
	defer stopAlarm(s.idleAlarm)
	defer stopAlarm(newAlarm(s.opts.MaxDuration, s.drain))
	var settings []byte
	if s.opts.HTTP3.AllowConnect {
		settings = []byte{settingExtendedConnect, 1}
	}
	s.start(settings)
	s.tasks.Go(s.goAwayWhenAsked)
	for {
		stream, err := s.quic.AcceptStream(context.Background())
		if err != nil {
			break
		}
		if !s.admit(stream) {
			reset(stream, codeRequestRejected)
			stream.ReleaseStreamCredit()
			continue
		}
		s.tasks.Go(func() {
			defer s.exchangeEnded(stream)
			newExchange(s, stream).serve()
		})
	}
	<-s.quic.Context().Done()
	s.tasks.Wait()
	err := s.whyClosed()
	if orderly, _ := closedInOrder(err); orderly {
		return nil
	}
	return err
}

func (s *server) admit(stream *quic.Stream) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.finished != nil {
		return false
	}
	s.nextID = uint64(stream.StreamID()) + streamIDStep
	if s.active++; s.active == 1 {
		stopAlarm(s.idleAlarm)
	}
	if s.requests++; s.requests == s.opts.MaxRequests {
		s.drain()
	}
	return true
}

// countReset takes a request that was reset before any reply, by the client or at its provocation.
func (s *server) countReset(started time.Time) {
	now := time.Now()
	s.mu.Lock()
	flooded := now.Sub(started) < codec.PrematureAge && !s.resets.Spend(now)
	s.mu.Unlock()
	if flooded {
		s.punish(errResetFlood)
	}
}

func (s *server) countAnswer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.resets.Refund(1)
}

func (s *server) exchangeEnded(stream *quic.Stream) {
	stream.ReleaseStreamCredit()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.active--; s.active > 0 {
		return
	}
	s.idleSince = time.Now()
	if s.finished != nil {
		close(s.finished)
	} else if s.idleAlarm != nil {
		s.idleAlarm.Reset(s.opts.IdleTimeout)
	}
}

// goAwayWhenAsked first sends a GOAWAY that refuses nothing, since requests may be on their way.
// Most clients then close the connection as soon as they are done with it.
func (s *server) goAwayWhenAsked() {
	if !s.await(s.drainAsked) {
		return
	}
	s.sendGoAway(maxRequestID)
	if !s.pause(s.opts.DrainTimeout) {
		return
	}
	s.sendGoAway(s.refuseMore())
	if !s.await(s.finished) {
		return
	}
	// Closing would discard whatever the client has yet to receive or read.
	if s.pause(max(s.opts.DelayedClose, time.Until(s.idleSince.Add(codec.FinalReplyGrace)))) {
		s.closeWith(codeNoError, "")
	}
}

// refuseMore returns the ID of the first request that will not be served.
func (s *server) refuseMore() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.finished = make(chan struct{}); s.active == 0 {
		close(s.finished)
	}
	return s.nextID
}

func (s *server) sendGoAway(id uint64) {
	s.sendControl(appendFrame(nil, frameGoAway, quicvarint.Append(nil, id)))
}

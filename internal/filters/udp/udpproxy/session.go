package udpproxy

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"
)

// session is one client's traffic with one endpoint.
type session struct {
	*proxy
	choice
	key sessionKey
	// upstream is connected, so that nobody but the endpoint can answer.
	upstream net.Conn
	cluster  clusterStats
	// lastActive is the session's age at its latest datagram.
	lastActive atomic.Int64

	received, sent, sendErrors atomic.Uint64
}

func (s *session) age() time.Duration { return time.Since(s.info.Start) }

func (s *session) idleAt() time.Time {
	return s.info.Start.Add(time.Duration(s.lastActive.Load())).Add(s.idleTimeout)
}

func (s *session) forward(payload []byte) {
	s.lastActive.Store(int64(s.age()))
	s.received.Add(1)
	s.info.BytesReceived.Add(int64(len(payload)))
	s.stats.received.count(len(payload))
	if _, err := s.upstream.Write(payload); err != nil {
		s.cluster.sendErrors.Inc()
		return
	}
	s.cluster.sent.count(len(payload))
}

// relayReplies runs until the session is removed, or has been idle for too long.
func (s *session) relayReplies() {
	defer s.panics.Recover(func(error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.remove(s)
	})
	// One byte more shows that a datagram is too large.
	payload := make([]byte, s.maxReply+1)
	nextLog := s.info.Start.Add(s.logInterval)
	for {
		wake := s.idleAt()
		if s.logInterval > 0 && nextLog.Before(wake) {
			wake = nextLog
		}
		_ = s.upstream.SetReadDeadline(wake)
		if !s.relayUntilDeadline(payload) || s.expire() {
			return
		}
		if now := time.Now(); s.logInterval > 0 && !now.Before(nextLog) {
			s.logAs(sessionPeriodic)
			nextLog = now.Add(s.logInterval)
		}
	}
}

// relayUntilDeadline reports false if the socket was closed first.
func (s *session) relayUntilDeadline(payload []byte) bool {
	for {
		switch n, err := s.upstream.Read(payload); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return true
		case errors.Is(err, net.ErrClosed):
			return false
		case err != nil:
			// ICMP has reported on an earlier datagram.
			s.cluster.receiveErrors.Inc()
		case n > s.maxReply:
			s.cluster.dropped.Inc()
		default:
			s.reply(payload[:n])
		}
	}
}

func (s *session) reply(payload []byte) {
	s.lastActive.Store(int64(s.age()))
	s.cluster.received.count(len(payload))
	if err := s.key.Socket.Reply(s.key.Flow, payload); err != nil {
		s.sendErrors.Add(1)
		s.stats.sendErrors.Inc()
		return
	}
	s.sent.Add(1)
	s.info.BytesSent.Add(int64(len(payload)))
	s.stats.sent.count(len(payload))
}

// expire removes the session if it is idle.
func (s *session) expire() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().Before(s.idleAt()) {
		return false
	}
	s.stats.idled.Inc()
	s.remove(s)
	return true
}

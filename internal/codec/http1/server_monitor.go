package http1

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// pollInterval is how often a connection is examined when reading it can tell no more.
const pollInterval = time.Second

type phase uint8

const (
	// phaseBusy is any work that has a deadline of its own.
	phaseBusy phase = iota
	phaseIdle
	phaseServing
	phaseStopped
)

// monitor does for a server what its own goroutine is too occupied to: it ends a
// connection that is idle or draining, and notices a client that leaves mid-request.
type monitor struct {
	src      *source
	opts     *codec.Options
	expires  time.Time
	draining atomic.Bool
	watchers sync.WaitGroup

	mu    sync.Mutex
	alarm alarm
	phase phase
	// dueAt is when an idle connection times out, or one that is serving gets a watcher.
	dueAt time.Time
	// interrupted is true while the read deadline is set to end the wait for a request.
	interrupted bool
	req         *message.Request
	// In a tunnel that is in use, the end of the client's input is only a half-close.
	tunnel, inUse bool
}

func (m *monitor) init(src *source, opts *codec.Options) {
	m.src, m.opts, m.alarm.ring = src, opts, m.ring
	m.expires = after(time.Now(), opts.MaxDuration)
}

func (m *monitor) idle() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.enter(phaseIdle, after(time.Now(), m.opts.IdleTimeout))
	if m.draining.Load() {
		m.interrupt()
	}
}

func (m *monitor) busy() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.enter(phaseBusy, time.Time{})
}

func (m *monitor) serving(req *message.Request, tunnel, hasData bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.req, m.tunnel, m.inUse = req, tunnel, hasData
	m.enter(phaseServing, req.Info.Start.Add(watchDelay))
}

func (m *monitor) tunnelOpened() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.inUse = true
}

// bodyRead records that the body's consumer, which would have noticed the client leave,
// has stopped reading for now.
func (m *monitor) bodyRead() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.inUse = true
	m.watchIn(watchDelay)
}

func (m *monitor) watchIn(delay time.Duration) {
	if m.phase == phaseServing {
		m.enter(phaseServing, time.Now().Add(delay))
	}
}

func (m *monitor) enter(next phase, dueAt time.Time) {
	m.phase, m.dueAt = next, dueAt
	if m.interrupted { // too late: a request had arrived
		m.interrupted = false
		setReadDeadline(m.src.conn, time.Time{})
	}
	m.setAlarm()
}

func (m *monitor) setAlarm() {
	at := m.dueAt
	if !m.draining.Load() {
		at = due.Earlier(at, m.expires)
	}
	if !at.IsZero() {
		m.alarm.set(at)
	}
}

func (m *monitor) interrupt() {
	if m.phase == phaseIdle {
		m.interrupted = true
		setReadDeadline(m.src.conn, socket.LongAgo())
	}
}

func (m *monitor) drain() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.draining.Store(true)
	m.interrupt()
}

func (m *monitor) stop() {
	m.mu.Lock()
	m.phase = phaseStopped
	m.alarm.clear()
	m.mu.Unlock()
	setReadDeadline(m.src.conn, socket.LongAgo())
	m.watchers.Wait()
}

func (m *monitor) ring() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.alarm.clear()
	if m.phase == phaseStopped {
		return
	}
	if hasCome(m.expires) {
		m.draining.Store(true)
		m.interrupt()
	}
	if hasCome(m.dueAt) {
		m.dueAt = time.Time{}
		m.interrupt()
		if m.phase == phaseServing {
			m.watchers.Go(m.watch)
		}
	}
	m.setAlarm()
}

// watch may outlast the request that it began with, and then serves the current one.
func (m *monitor) watch() {
	var sent bool
	err := m.opts.Panics.Do(func() (err error) {
		sent, err = m.src.readAhead()
		return err
	})
	m.mu.Lock()
	defer m.mu.Unlock()
	m.inUse = m.inUse || sent
	switch {
	case m.phase != phaseServing, errors.Is(err, errBeingRead):
	case err == nil, errors.Is(err, os.ErrDeadlineExceeded):
		m.watchIn(watchDelay)
	case (errors.Is(err, errReadAheadFull) || (isEOF(err) && m.tunnel && m.inUse)) && socket.PendingError(m.src.conn) == nil:
		m.watchIn(pollInterval)
	default:
		m.req.Cancel(message.ErrClientClosed)
	}
}

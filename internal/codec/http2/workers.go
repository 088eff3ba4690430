package http2

import (
	"slices"
	"sync"
	"time"
)

const (
	// workerPatience is how long a worker goes unneeded before it is let go.
	workerPatience = 2 * time.Second
	// spareWaiting lets a connection with a low limit on streams absorb a burst of resets.
	spareWaiting = 64
)

// workerPool holds the goroutines that run a connection's exchanges. They are reused
// because a new one would have to grow its stack again.
//
// There are never more than MaxConcurrentStreams, so resetting a stream does not buy
// the client another handler. A request that finds them all busy waits: the client is
// entitled to open it as soon as an earlier stream has closed.
type workerPool struct {
	all     sync.WaitGroup
	busy    uint32
	waiting []*serverExchange
	// idle is a stack, of which the bottom unneeded have not run since the last trim.
	idle     []*worker
	unneeded int
	trim     alarm
}

type worker struct {
	work chan *serverExchange
	// spare is the exchange that it ran last, if that can be used again.
	spare *serverExchange
}

func (s *server) isBackedUp() bool {
	return int64(len(s.workers.waiting)) >= int64(s.opts.HTTP2.MaxConcurrentStreams)+spareWaiting
}

// dispatch has e run, and returns a spare exchange in return if there is one.
func (s *server) dispatch(e *serverExchange) *serverExchange {
	pool := &s.workers
	if pool.busy >= s.opts.HTTP2.MaxConcurrentStreams {
		pool.waiting = append(pool.waiting, e)
		return nil
	}
	pool.busy++
	if len(pool.idle) == 0 {
		pool.all.Go(func() { s.work(e) })
		return nil
	}
	top := len(pool.idle) - 1
	w := pool.idle[top]
	pool.idle, pool.unneeded = slices.Delete(pool.idle, top, top+1), min(pool.unneeded, top)
	spare := w.spare
	w.spare = nil
	w.work <- e
	return spare
}

func (s *server) work(e *serverExchange) {
	w := &worker{work: make(chan *serverExchange, 1)}
	for ; e != nil; e = <-w.work {
		answered, reusable := e.serve()
		if reusable && w.spare == nil {
			e.renew()
			w.spare = e
		} else {
			e.drop()
		}
		s.findWork(w, answered)
	}
	w.spare.drop()
}

// findWork sees to it that w is given an exchange, or dismissed, now or later.
func (s *server) findWork(w *worker, answered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if answered {
		s.resets.Refund(1)
	}
	s.exchangeEnded()
	pool := &s.workers
	switch {
	case len(pool.waiting) > 0:
		w.work <- pool.waiting[0]
		pool.waiting = slices.Delete(pool.waiting, 0, 1)
	case s.err != nil:
		close(w.work)
	default:
		pool.busy--
		pool.idle = append(pool.idle, w)
		if !pool.trim.isSet() {
			s.trimWorkers()
		}
	}
}

func (s *server) trimWorkers() {
	pool := &s.workers
	s.dismissWorkers(pool.unneeded)
	if pool.unneeded = len(pool.idle); pool.unneeded > 0 {
		s.setAlarm(&pool.trim, workerPatience, s.trimWorkers)
	}
}

func (s *server) dismissWorkers(n int) {
	for _, w := range s.workers.idle[:n] {
		close(w.work)
	}
	s.workers.idle = slices.Delete(s.workers.idle, 0, n)
}

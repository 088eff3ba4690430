package extproc

import (
	"context"
	"time"

	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
)

// outputFactor is how many buffer limits of a server's output may wait for their consumer.
// It is more than one so that the other direction's answers do not get stuck behind them.
const outputFactor = 16

// link is a session's stream, which is opened for the first message. Its two goroutines,
// one to write and one to read, end at most closeTimeout after the session's part does.
type link struct {
	session *session
	open    func() (stream, error)
	cancel  context.CancelFunc

	outbox []*procv3.ProcessingRequest
	// queued counts the bytes of body in outbox.
	queued                 int
	begun, closing, broken bool
	// ended is true once the stream has, and grace runs from closing until then.
	ended bool
	grace *time.Timer
}

func (l *link) prepare(s *session) {
	ctx, cancel := context.WithCancel(context.Background())
	*l = link{session: s, open: s.server.prepare(ctx, s.req, s.callMetadata), cancel: cancel}
}

// send does not wait. Whoever sends a body first waits until queued is within the limit.
func (l *link) send(msg *procv3.ProcessingRequest) {
	s := l.session
	if !l.begun {
		l.begun = true
		s.started.Inc()
		if !s.observes {
			msg.ProtocolConfig = &procv3.ProtocolConfiguration{
				RequestBodyMode: s.sendingOf(ofRequest).body, ResponseBodyMode: s.sendingOf(ofResponse).body,
				SendBodyWithoutWaitingForHeaderResponse: s.streamsEarly,
			}
		}
		go l.run()
	}
	l.outbox, l.queued = append(l.outbox, msg), l.queued+bodySize(msg)
	s.sent.Inc()
	s.changed.Broadcast()
}

func bodySize(msg *procv3.ProcessingRequest) int {
	return len(msg.GetRequestBody().GetBody()) + len(msg.GetResponseBody().GetBody())
}

// close half-closes the stream. Only an observer is still sent what is queued.
func (l *link) close() {
	s := l.session
	if l.closing {
		return
	}
	l.closing = true
	if l.begun && !l.broken {
		s.closed.Inc()
	}
	if !s.observes {
		l.outbox = nil
	}
	if l.begun && !l.ended {
		l.grace = time.AfterFunc(s.closeTimeout, l.cancel)
	} else {
		l.cancel()
	}
}

// run takes the lock itself, as write and read do.
func (l *link) run() {
	s := l.session
	err := s.panics.Do(func() error {
		stream, err := l.open()
		if err != nil {
			return err
		}
		go l.write(stream)
		return l.read(stream)
	})
	l.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.ended = true; l.grace != nil {
		l.grace.Stop()
	}
	s.streamEnded(err)
}

func (l *link) write(stream stream) {
	s := l.session
	defer s.panics.Recover(func(fault error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.crash(fault)
	})
	for msg := l.next(); msg != nil; msg = l.next() {
		if stream.Send(msg) != nil {
			return // The reader is told why.
		}
	}
	_ = stream.CloseSend()
}

// next returns nil after the last message.
func (l *link) next() *procv3.ProcessingRequest {
	s := l.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(l.outbox) == 0 {
		if l.closing {
			return nil
		}
		s.changed.Wait()
	}
	msg := shift(&l.outbox)
	l.queued -= bodySize(msg)
	s.changed.Broadcast()
	return msg
}

func (l *link) read(stream stream) error {
	for {
		msg, err := stream.Recv()
		if err != nil {
			return err
		}
		l.deliver(msg)
	}
}

func (l *link) deliver(msg *procv3.ProcessingResponse) {
	s := l.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.over && !s.observes {
		s.receive(msg)
		s.changed.Broadcast()
	}
	for !s.over && (s.flows[ofRequest].isBackedUp() || s.flows[ofResponse].isBackedUp()) {
		s.changed.Wait()
	}
}

// isBackedUp reports whether the server must wait for the consumer. It need not if it has no more
// of the body to send, or the consumer is waiting for one of its answers.
func (f *flow) isBackedUp() bool {
	return f.held/outputFactor > f.limit && (f.duplexOpen || f.awaits(bodyPart)) && f.output[0].settled
}

// shift removes the first of a queue, and keeps no reference to it.
func shift[T any](queue *[]*T) *T {
	first := (*queue)[0]
	(*queue)[0], *queue = nil, (*queue)[1:]
	return first
}

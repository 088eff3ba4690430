package cluster

import (
	"errors"
	"time"

	"github.com/sendling/sendling/internal/message"
)

var errMaxStreamDuration = errors.New("upstream max stream duration reached")

// sendWithin enforces the cluster's max_stream_duration, the response's body included.
// It cancels a fork, which leaves the client's own request able to take the reply.
func (s *sender) sendWithin(limit time.Duration, req *message.Request) (*message.Response, error) {
	fork := req.Fork()
	timer := &streamTimer{time.AfterFunc(limit, func() {
		s.cluster.stats.maxDurationReached.Inc()
		fork.Cancel(&message.UpstreamError{Reason: message.LocalStreamReset, Sent: true, Err: errMaxStreamDuration})
	})}
	if fork.Watch(timer) != nil {
		timer.Stop()
	}

	resp, err := s.send(fork)
	if err == nil {
		return resp, nil
	}
	fork.Cancel(err)
	if !errors.Is(err, errMaxStreamDuration) {
		return nil, err
	}
	status := 504
	if req.Body != nil && !req.Info.RequestEnded.Load() {
		status = 408
	}
	req.Info.Flags |= message.UpstreamMaxStreamDuration
	return message.LocalReply(req, status, errMaxStreamDuration.Error(), "upstream_max_stream_duration_reached"), nil
}

// streamTimer stops when its request ends.
type streamTimer struct{ *time.Timer }

func (t *streamTimer) Abort(error) { t.Stop() }

package credentialinjector

import (
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
)

// renewalWait bounds how long a request that may be replayed waits for a new token.
const renewalWait = 5 * time.Second

// isRefusal reports whether the upstream itself turned the credential down.
func isRefusal(resp *message.Response) bool {
	const grpcUnauthenticated = "16"
	return resp != nil && !resp.Local && (resp.Status == 401 || resp.Header.Get("grpc-status") == grpcUnauthenticated)
}

// send has the token renewed if the upstream refuses it.
func (f *injector) send(req *message.Request, next message.Handler, sent *version) (*message.Response, error) {
	sent.inject(req)
	resp, err := f.forward(req, next, sent)
	if isRefusal(resp) {
		f.credential.refresh(sent)
	}
	return resp, err
}

// sendAndReplay is send, and then sends req once more if that led to another token.
func (f *injector) sendAndReplay(req *message.Request, next message.Handler, sent *version) (*message.Response, error) {
	var recording *replay.Recording
	if req.Body != nil {
		recording = replay.Record(req.Body, req.Info.BufferLimit, func() {})
		defer recording.Stop()
	}
	var attempt *message.Request
	// The router learns from req which credential was sent, and keeps its echo from logs and redirects.
	defer func() { req.Header, req.AddSecrets = attempt.Header.Clone(), attempt.AddSecrets }()
	fork := func() *message.Request {
		attempt = req.Fork()
		attempt.Endpoint = req.Endpoint
		if recording != nil {
			attempt.Body = recording.Replay()
		}
		return attempt
	}
	first := fork()
	resp, err := f.send(first, next, sent)
	if !isRefusal(resp) || recording != nil && !recording.Replayable() {
		return resp, err
	}
	awaitAll(req, f.credential.refresh(sent))
	renewed, ok := f.credential.current(f.log)
	if !ok || renewed.values == sent.values || recording != nil && !recording.Rewind() {
		return resp, nil
	}
	resp.Close()
	first.Cancel(message.ErrExchangeOver)
	f.replayed.Inc()
	second := fork()
	if recording != nil {
		recording.Stop()
	}
	return f.send(second, next, renewed)
}

// refresh asks for each secret anew, and returns a channel for each fetch that is under way.
func (c *credential) refresh(refused *version) (fetches []<-chan struct{}) {
	for part, handle := range c.secrets {
		if handle == nil {
			continue
		}
		if over := handle.Refresh(refused.from[part]); over != nil {
			fetches = append(fetches, over)
		}
	}
	return fetches
}

func awaitAll(req *message.Request, fetches []<-chan struct{}) {
	timeout := time.After(renewalWait)
	for _, over := range fetches {
		select {
		case <-over:
		case <-timeout:
			return
		case <-req.Context().Done():
			return
		}
	}
}

package credentialinjector

import (
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
	"github.com/sendling/sendling/internal/secret"
)

// renewalWait bounds how long a request that may be replayed waits for a new token.
const renewalWait = 5 * time.Second

// isRefusal reports whether the upstream itself turned the credential down.
func isRefusal(resp *message.Response) bool {
	const grpcUnauthenticated = "16"
	return resp != nil && !resp.Local && (resp.Status == 401 || resp.Header.Get("grpc-status") == grpcUnauthenticated)
}

// send has the token renewed if the upstream refuses it.
func (f *injector) send(req *message.Request, next message.Handler, sent *prefixed) (*message.Response, error) {
	f.credential.apply(req, sent)
	resp, err := next.RoundTrip(req)
	if isRefusal(resp) {
		f.credential.token.Refresh(sent.from)
	}
	return resp, err
}

// sendAndReplay is send, and then sends req once more if that led to another token.
func (f *injector) sendAndReplay(req *message.Request, next message.Handler, sent *prefixed) (*message.Response, error) {
	var recording *replay.Recording
	if req.Body != nil {
		recording = replay.Record(req.Body, req.Info.BufferLimit, func() {})
		defer recording.Stop()
	}
	fork := func() *message.Request {
		attempt := req.Fork()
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
	awaitRenewal(req, f.credential.token, sent.from)
	renewed, ok := f.credential.value()
	if !ok || renewed.value == sent.value || recording != nil && !recording.Rewind() {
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

func awaitRenewal(req *message.Request, token *secret.Handle[secret.Token], refused *secret.Token) {
	if over := token.Refresh(refused); over != nil {
		select {
		case <-over:
		case <-time.After(renewalWait):
		case <-req.Context().Done():
		}
	}
}

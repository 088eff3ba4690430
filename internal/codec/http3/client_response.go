package http3

import (
	"errors"
	"io"
	"syscall"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

func (k *call) readResponse() (*message.Response, error) {
	for range codec.MaxInterimReplies + 1 {
		if err := k.in.readHead(); errors.Is(err, io.EOF) {
			return nil, errNoResponse
		} else if err != nil {
			return nil, err
		}
		k.heard = true
		k.client.proven.Store(true)
		status, fault := k.in.section.Status()
		if fault != section.NoFault {
			return nil, malformed(fault)
		}
		resp := message.NewResponse(status)
		k.in.section.CopyFields(&resp.Header)
		if status >= 200 {
			if err := k.startResponse(resp); err != nil {
				resp.Close()
				return nil, err
			}
			return resp, nil
		}
		if k.req.Interim != nil {
			k.req.Interim(status, &resp.Header)
		}
		resp.Close()
	}
	return nil, errInterimFlood
}

func (k *call) startResponse(resp *message.Response) error {
	if k.req.IsTunnel() && resp.Status/100 == 2 {
		k.startTunnel(resp)
		return nil
	}
	declared, noContent := k.in.section.ContentLength(), section.HasNoContent(k.req.Method, resp.Status)
	resp.ContentLength, k.in.toReceive = declared, declared
	// gRPC's status in the headers is understood only if they end the response.
	if noContent || declared == 0 || resp.Header.Has("grpc-status") {
		k.in.awaitEnd(k.stream)
	}
	switch {
	case noContent && !k.in.frames.ended():
		k.in.toReceive, resp.Body = 0, k
	case !k.in.frames.ended():
		resp.Body = k
	case declared > 0 && !noContent:
		return malformed(section.BadContentLength)
	default:
		k.err = io.EOF
	}
	return nil
}

func (k *call) startTunnel(resp *message.Response) {
	k.update(func() { k.opensTunnel = true })
	k.in.tunnel, resp.Body = true, k
	if k.req.Upgrade != "" {
		resp.Status = 101
		section.AddUpgradeFields(&resp.Header, k.req.Upgrade)
		section.AnswerWebSocketKey(k.req, resp)
	}
	if k.req.Body != nil {
		k.startBody(message.UnknownLength)
	}
}

// Next implements message.Body.
func (k *call) Next() ([]byte, error) {
	if k.err != nil {
		return nil, k.err
	}
	chunk, err := k.in.next()
	switch {
	case err == nil:
		return chunk, nil
	case errors.Is(err, io.EOF):
		k.err = io.EOF
		k.update(func() { k.receiving = false })
		return chunk, io.EOF
	}
	k.err = k.explain(err)
	return nil, k.err
}

// Ready implements message.Body.
func (k *call) Ready() bool { return k.err != nil || k.in.ready() }

// Trailer implements message.Body.
func (k *call) Trailer() *message.Header { return k.in.trailer }

// explain returns what the caller is told of the stream's failure, and punishes a breach.
func (k *call) explain(err error) error {
	if cause := k.aborted.Load(); cause != nil {
		if err = *cause; !errors.Is(err, errGoingAway) {
			return err
		}
	}
	failure := &message.UpstreamError{Reason: message.ProtocolError, Sent: k.sent, Err: err}
	code, wasReset := peerReset(err)
	breach, isMalformed := errors.AsType[malformed](err)
	k.client.punish(err)
	switch refused := errors.Is(err, errGoingAway) || wasReset && code == codeRequestRejected; {
	case refused && !k.heard:
		failure.Reason, failure.Replayable = message.RefusedStream, !k.bodyTouched
	case wasReset:
		failure.Reason = message.RemoteReset
	case isMalformed:
		reset(k.stream, breach.code())
	case errors.Is(err, errNoResponse), errors.Is(err, errInterimFlood):
	case k.client.breach.Load() != nil:
		failure.Err = k.client.breach.Load()
	default:
		failure.Reason, failure.Replayable = message.ConnectionTerminated, !k.sent || k.mayRepeatAfter(err)
	}
	return failure
}

// mayRepeatAfter reports whether the upstream may just have closed a pooled connection as we used it.
func (k *call) mayRepeatAfter(lost error) bool {
	_, byPeer := closedInOrder(lost)
	_, forgotten := errors.AsType[*quic.StatelessResetError](lost)
	return (byPeer || forgotten || errors.Is(lost, syscall.ECONNREFUSED)) &&
		k.reusedConn && !k.heard && !k.bodyTouched && !k.req.IsTunnel() && codec.IsIdempotent(k.req.Method)
}

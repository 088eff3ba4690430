package http2

import (
	"errors"
	"slices"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// maxWaitingReplies bounds the 1xx responses held for a caller that is slow to take them.
const maxWaitingReplies = 32

// receiveResponse takes an interim or final response from the reader.
func (k *call) receiveResponse(b *headerBlock) {
	k.heard, k.client.proven = true, true
	switch status, fault := b.Status(); {
	case fault != section.NoFault:
		k.punish(violation(fault))
	case status >= 200:
		k.receiveFinal(status, b)
	case b.endStream:
		k.punish(badSequence)
	case len(k.replies) >= maxWaitingReplies, k.interims >= codec.MaxInterimReplies:
		k.punish(tooManyInterims)
	default:
		k.interims++
		k.addReply(status, b)
	}
}

func (k *call) receiveFinal(status int, b *headerBlock) {
	declared := b.ContentLength()
	switch k.opensTunnel = k.tunnel && status/100 == 2; {
	case k.opensTunnel:
		declared = message.UnknownLength
	case section.HasNoContent(k.method, status):
		k.toReceive = 0
	case b.endStream && declared > 0:
		k.punish(badContentLength)
		return
	default:
		k.toReceive = declared
	}
	resp := k.addReply(status, b)
	resp.ContentLength = declared
	if k.opensTunnel && k.upgrade != "" {
		resp.Status = 101
		section.AddUpgradeFields(&resp.Header, k.upgrade)
	}
	// A tunnel that is still open towards the upstream needs a body to be closed by.
	if !b.endStream || k.opensTunnel && !k.sentEnd {
		resp.Body = k
	}
	k.awaitingHeaders = false
	if b.endStream {
		k.endReceiving()
	}
}

func (k *call) addReply(status int, b *headerBlock) *message.Response {
	resp := message.NewResponse(status)
	b.CopyFields(&resp.Header)
	k.replies = append(k.replies, resp)
	k.readable.Broadcast()
	return resp
}

func (k *call) awaitReply() (*message.Response, error) {
	k.conn.mu.Lock()
	defer k.conn.mu.Unlock()
	for {
		switch {
		case k.cancelled != nil:
			return nil, k.cancelled
		case len(k.replies) > 0:
			resp := k.replies[0]
			k.replies = slices.Delete(k.replies, 0, 1)
			return resp, nil
		case k.err != nil:
			return nil, k.err
		}
		k.readable.Wait()
	}
}

// failed leaves the consumer what has arrived. A complete response stands, whatever follows it.
func (k *call) failed(cause error) error {
	err := &message.UpstreamError{Reason: message.ProtocolError, Sent: true, Err: cause}
	unanswered := !k.heard && !k.bodyTouched
	reset, wasReset := errors.AsType[peerReset](cause)
	lost, wasLost := errors.AsType[*connLost](cause)
	switch {
	case errors.Is(cause, errGoingAway) && k.heard:
		// An upstream that has begun to answer has processed the request, whatever it says.
		err.Reason = message.ConnectionTerminated
	case errors.Is(cause, errGoingAway), wasReset && http2.ErrCode(reset) == http2.ErrCodeRefusedStream && !k.heard:
		err.Reason, err.Replayable = message.RefusedStream, unanswered
	case wasReset:
		err.Reason = message.RemoteReset
	case wasLost:
		err.Reason, err.Err = reasonForLoss(lost.cause), lost.cause
		byPeer := err.Reason == message.ConnectionTerminated && !errors.Is(err, errClosed) && !errors.Is(err, errKeepalive)
		err.Replayable = byPeer && unanswered && k.reusedConn && !k.tunnel && codec.IsIdempotent(k.method)
	}
	if k.carriesTCP() && isOrderlyReset(cause) {
		k.recvEnded = true
	}
	if !k.recvEnded && k.readErr == nil {
		k.readErr = err
	}
	return err
}

func reasonForLoss(cause error) message.ResetReason {
	if _, breach := errors.AsType[*connError](cause); breach {
		return message.ProtocolError
	}
	return message.ConnectionTerminated
}

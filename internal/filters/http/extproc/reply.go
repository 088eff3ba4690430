package extproc

import (
	"cmp"
	"errors"
	"io"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mutation"
)

// conclude ends a session that has no response to pass on, because of a refusal or else of err.
func (s *session) conclude(err error) (*message.Response, error) {
	s.release()
	r, refused := errors.AsType[*refusal](s.stop)
	if !refused {
		return nil, err
	}
	status, body := int(r.GetStatus().GetCode()), string(r.GetBody())
	if status < 200 || status > 599 {
		status = 200
	} else if status == 204 || status == 304 {
		body = ""
	}
	grpcStatus := message.GRPCStatusFor(status)
	if r.GetGrpcStatus() != nil {
		grpcStatus = int(r.GetGrpcStatus().GetStatus())
	}
	resp := message.LocalReplyWithGRPCStatus(s.req, status, grpcStatus, body, oneWord(r.GetDetails()))
	// The reply goes out in any case, with the changes that could be made.
	_ = s.mutate(mutation.Head{Header: &resp.Header}, r.GetHeaders())
	return resp, nil
}

// onStreamedReply takes a part of a response that the server sends in the upstream's place.
func (s *session) onStreamedReply(msg *procv3.StreamedImmediateResponse) error {
	request, response := &s.flows[ofRequest], &s.flows[ofResponse]
	if head := msg.GetHeadersResponse(); head != nil {
		if !request.awaits(headersPart) || request.sends.body != unsent && request.sends.body != duplex {
			return errSpurious
		}
		s.ownHead, request.dismissed = head, true
		request.settle(nil)
		response.duplexOpen, response.err = !head.GetEndOfStream(), io.EOF
	} else if s.ownHead == nil {
		return errSpurious
	} else if trailers := msg.GetTrailersResponse(); trailers != nil {
		response.duplexOpen, response.trailer = false, new(message.Header)
		if err := addAll(mutation.Head{Header: response.trailer}, trailers); err != nil {
			return err
		}
	} else {
		response.onDuplexChunk(msg.GetBodyResponse())
	}
	if !response.duplexOpen {
		s.finish()
	}
	return nil
}

// streamedReply returns the response that the server has begun.
func (s *session) streamedReply() (*message.Response, error) {
	resp := message.NewResponse(0)
	err := addAll(mutation.OfResponse(resp), s.ownHead.GetHeaders())
	if err == nil && resp.Status == 0 {
		err = errors.New("the streamed response has no valid status")
	}
	if err != nil {
		resp.Close()
		s.refuse(newRefusal(s.statusOnError, "", err.Error()))
		return s.conclude(err)
	}
	resp.Local, s.req.Info.Details = true, "ext_proc_streamed_immediate_response"
	if s.ownHead.GetEndOfStream() || !mayHaveBody(s.req, resp) {
		resp.ContentLength = 0
		s.release()
	} else {
		resp.Body = body{&s.flows[ofResponse]}
	}
	return resp, nil
}

func addAll(head mutation.Head, headers *corev3.HeaderMap) error {
	var changes []mutation.Change
	for _, header := range headers.GetHeaders() {
		change := mutation.Change{Action: mutation.Add, Name: header.GetKey(), Value: cmp.Or(string(header.GetRawValue()), header.GetValue())}
		if change.Name == ":status" {
			change.Action = mutation.Set
		}
		changes = append(changes, change)
	}
	if err := mutation.CheckSize(changes); err != nil {
		return err
	}
	rules := mutation.Unrestricted()
	_, err := rules.Apply(head, changes)
	return err
}

func mayHaveBody(req *message.Request, resp *message.Response) bool {
	return req.Method != "HEAD" && resp.Status != 204 && resp.Status != 304
}

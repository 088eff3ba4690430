package grpcconn

import (
	"context"
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/message"
)

// prefixSize covers a message's compression flag and its length.
const prefixSize = 5

func encode(m any) (frame []byte, err error) {
	msg, ok := m.(proto.Message)
	if !ok {
		return nil, status.Errorf(codes.Internal, "%T is not a protobuf message", m)
	}
	if frame, err = (proto.MarshalOptions{}).MarshalAppend(make([]byte, prefixSize), msg); err != nil {
		return nil, status.Errorf(codes.Internal, "cannot encode the request: %v", err)
	}
	binary.BigEndian.PutUint32(frame[1:], uint32(len(frame)-prefixSize))
	return frame, nil
}

func decode(payload []byte, into any) error {
	msg, ok := into.(proto.Message)
	if !ok {
		return status.Errorf(codes.Internal, "%T is not a protobuf message", into)
	}
	if err := proto.Unmarshal(payload, msg); err != nil {
		return status.Errorf(codes.Internal, "cannot decode the response: %v", err)
	}
	return nil
}

// call is one request, and the reading of its response.
type call struct {
	conn *Conn
	ctx  context.Context
	// deliver takes each message. It ends the call by returning a status.
	deliver func(payload []byte) error
	// Either may be nil.
	onHeader, onTrailer func(*message.Header)
}

// make returns the call's status: io.EOF for OK.
func (c *call) make(req *message.Request) error {
	resp, err := c.conn.handler.RoundTrip(req)
	if err == nil {
		defer resp.Close()
	}
	if protocol := req.Info.Upstream.Protocol; protocol == message.HTTP10 || protocol == message.HTTP11 {
		return notHTTP2(c.conn.opts.Cluster)
	}
	if err != nil {
		return c.broken(err)
	}
	if err = c.receive(resp); err == io.EOF { //nolint:errorlint // a lost connection's error may wrap io.EOF
		return err
	}
	return Redact(err, secretsIn(&req.Header))
}

// receive passes on the response's messages, and returns the call's status: io.EOF for OK.
func (c *call) receive(resp *message.Response) error {
	if c.onHeader != nil {
		c.onHeader(&resp.Header)
	}
	if resp.Header.Has("grpc-status") {
		return c.conclude(&resp.Header)
	}
	if err := checkIsGRPC(resp); err != nil {
		return err
	}
	body := message.BodyReader(resp.Body)
	for {
		payload, err := c.readMessage(body)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := c.deliver(payload); err != nil {
			return err
		}
	}
	if resp.Body == nil || resp.Body.Trailer() == nil {
		return status.Error(codes.Internal, "the response ended without trailers")
	}
	return c.conclude(resp.Body.Trailer())
}

func (c *call) conclude(trailer *message.Header) error {
	if c.onTrailer != nil {
		c.onTrailer(trailer)
	}
	return statusIn(trailer)
}

// readMessage returns io.EOF if the body ends between two messages, and otherwise fails with a status.
func (c *call) readMessage(body io.Reader) ([]byte, error) {
	var prefix [prefixSize]byte
	// Compared directly: a lost connection's error may wrap io.EOF.
	if _, err := io.ReadFull(body, prefix[:]); err == io.EOF {
		return nil, err
	} else if err != nil {
		return nil, c.broken(err)
	}
	size := int64(binary.BigEndian.Uint32(prefix[1:]))
	switch limit := c.conn.opts.MaxMessageSize; {
	case prefix[0] != 0:
		return nil, status.Error(codes.Internal, "a message is compressed, which was not offered")
	case size > limit:
		return nil, status.Errorf(codes.ResourceExhausted,
			"a message of %d bytes is over the limit of %d; raise envoy_grpc.max_receive_message_length", size, limit)
	}
	// Memory is taken as bytes arrive, not on the prefix's word.
	payload, err := io.ReadAll(io.LimitReader(body, size))
	if err == nil && int64(len(payload)) < size {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, c.broken(err)
	}
	return payload, nil
}

// broken returns the status of a call that ended without one from the server.
func (c *call) broken(err error) error {
	if c.ctx.Err() == nil {
		return unavailable{err}
	}
	if cause, ok := errors.AsType[abortion](context.Cause(c.ctx)); ok {
		return cause.error
	}
	return status.FromContextError(c.ctx.Err()).Err()
}

// unavailable is the status of a call that the handler failed, and keeps the cause for [errors.As].
type unavailable struct{ cause error }

func (u unavailable) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, u.cause.Error())
}
func (u unavailable) Error() string      { return u.GRPCStatus().String() }
func (u unavailable) As(target any) bool { return errors.As(u.cause, target) }

// abortion is the status of a call that this side could not go on with.
type abortion struct{ error }

package xdstest

import (
	"encoding/binary"
	"io"
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/message"
)

// Script is a server that leaves each stream to the test, which receives it from the channel.
type Script chan *Stream

// Stream is the server's end of a discovery stream.
type Stream struct {
	Request *message.Request
	frames  chan []byte
}

// RoundTrip waits for the test to take the stream.
func (s Script) RoundTrip(req *message.Request) (*message.Response, error) {
	stream := &Stream{Request: req, frames: make(chan []byte)}
	select {
	case s <- stream:
	case <-req.Context().Done():
		return nil, req.Err()
	}
	resp := message.NewResponse(200)
	resp.Header.Add("content-type", "application/grpc")
	resp.Body = responseBody{stream}
	return resp, nil
}

const prefixSize = 5

// Recv waits for the client's next request.
func (s *Stream) Recv(t testing.TB) *discoveryv3.DiscoveryRequest {
	t.Helper()
	req := new(discoveryv3.DiscoveryRequest)
	if err := s.Read(req); err != nil {
		t.Fatal(err)
	}
	return req
}

// Read waits for the client's next request, of either protocol.
func (s *Stream) Read(req proto.Message) error {
	frame, err := s.Request.Body.Next()
	if err != nil {
		return err
	}
	return proto.Unmarshal(frame[prefixSize:], req)
}

// Write sends a response of either protocol, unless the client has left.
func (s *Stream) Write(resp proto.Message) error {
	payload, err := proto.Marshal(resp)
	if err != nil {
		return err
	}
	select {
	case s.frames <- append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(payload))), payload...):
		return nil
	case <-s.Request.Context().Done():
		return s.Request.Err()
	}
}

// Push sends resources, under the nonce "nonce-" and the version, and returns the client's answer.
func (s *Stream) Push(t testing.TB, version string, resources ...proto.Message) *discoveryv3.DiscoveryRequest {
	t.Helper()
	resp := &discoveryv3.DiscoveryResponse{VersionInfo: version, Nonce: "nonce-" + version}
	for _, resource := range resources {
		resp.Resources = append(resp.Resources, pack(t, resource))
	}
	if err := s.Write(resp); err != nil {
		t.Fatal(err)
	}
	return s.Recv(t)
}

// End closes the stream with the status UNAVAILABLE.
func (s *Stream) End() { close(s.frames) }

// WithTTL wraps a resource. Without one, it makes a heartbeat.
func WithTTL(t testing.TB, name string, ttl time.Duration, resource proto.Message) proto.Message {
	wrapper := &discoveryv3.Resource{Name: name, Ttl: durationpb.New(ttl)}
	if resource != nil {
		wrapper.Resource = pack(t, resource)
	}
	return wrapper
}

func pack(t testing.TB, msg proto.Message) *anypb.Any {
	packed, err := anypb.New(msg)
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

type responseBody struct{ *Stream }

func (b responseBody) Next() ([]byte, error) {
	select {
	case frame, open := <-b.frames:
		if !open {
			return nil, io.EOF
		}
		return frame, nil
	case <-b.Request.Context().Done():
		return nil, b.Request.Err()
	}
}

func (responseBody) Trailer() *message.Header {
	var trailer message.Header
	trailer.Add("grpc-status", "14")
	return &trailer
}

func (responseBody) Ready() bool { return false }
func (responseBody) Close()      {}

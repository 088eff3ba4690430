package xds

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/controlplane"
)

// quietSuccess is how long a stream must last to count as connected without a response.
// A server with nothing new sends none, and not even headers.
const quietSuccess = time.Second

// stream is one gRPC call. Its two halves share the lock, and neither holds it on the network.
type stream struct {
	*grpcTransport
	feed    *feed
	session *controlplane.Session
	// kind is that of a stream that is not aggregated.
	kind Type

	sentNode bool
	// strays are the rejections of unknown types, by URL. They are held back until strayPause.
	strays     map[string]answer
	strayPause time.Time
}

// run returns why the stream ended.
func (s *stream) run(ctx context.Context, conn grpc.ClientConnInterface) error {
	var sending sync.WaitGroup
	defer sending.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	sent := s.session.Begin()
	call, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, s.method())
	if err != nil {
		return err
	}
	client := s.feed.client
	sending.Go(func() {
		// Until then the call may be waiting for a credential, or for a connection.
		select {
		case <-sent:
			client.after(ctx, quietSuccess, func() { setConnected(s.feed) })
		case <-ctx.Done():
		}
	})
	unsent := make(chan error, 1)
	sending.Go(func() {
		// io.EOF means that the stream is over, and RecvMsg says why.
		if err := s.send(ctx, call); ctx.Err() == nil && !errors.Is(err, io.EOF) {
			unsent <- err
			cancel()
		}
	})
	for {
		resp, err := s.protocol.receive(call, s.kindOf)
		if err != nil {
			select {
			case err = <-unsent:
			default:
			}
			return err
		}
		s.session.Answered()
		client.updateUnlessDone(ctx, func() { s.take(resp) })
	}
}

func (s *stream) method() string {
	// A foreign type has no service of its own.
	if s.aggregated || s.kind.foreign() {
		return "/envoy.service.discovery.v3.AggregatedDiscoveryService/" + s.protocol.verb() + "AggregatedResources"
	}
	return s.kind.method(s.protocol.verb())
}

// kindOf returns the type to decode a response as. It is the zero Type for an unknown URL.
func (s *stream) kindOf(url string) Type {
	if !s.aggregated {
		return s.kind
	}
	if kind, ok := typeOf(url); ok {
		return kind
	}
	return s.feed.client.foreign.find(url)
}

func (s *stream) take(resp *response) {
	setConnected(s.feed)
	defer s.feed.nudge()
	kind := s.kindOf(resp.typeURL)
	if kind == (Type{}) {
		s.refuseUnknown(resp)
		return
	}
	t := s.feed.topic(kind)
	if !t.talk.opened {
		// An answer would be the first request of its type, and be taken for a wildcard.
		s.feed.client.opts.Log.Warn("ignoring resources that were not asked for", "type", resp.typeURL, "source", s.String())
		t.talk.last = newAnswer(resp, nil)
		return
	}
	s.protocol.note(t, resp)
	t.talk.owe(newAnswer(resp, t.receive(resp)))
}

func (s *stream) refuseUnknown(resp *response) {
	const maxURL = 256
	err := fmt.Errorf("resources of type %q are not supported; send only the types that were asked for", clip(resp.typeURL, maxURL))
	log := s.feed.client.opts.Log.Debug
	if s.strays == nil {
		log, s.strays = s.feed.client.opts.Log.Warn, make(map[string]answer)
	}
	log("update rejected", "source", s.String(), "error", err.Error())
	// A server may end a stream for a request without a type.
	if resp.typeURL != "" && len(s.strays) < maxAnswers {
		s.strays[resp.typeURL] = newAnswer(resp, err)
	}
}

// outbox is what there is to send now, and when to look again.
type outbox struct {
	requests []proto.Message
	resumed  <-chan struct{}
	// delay is zero unless something is held back for a time.
	delay time.Duration
}

// holdsUntil reports whether a time is still to come, and then sees to another look.
func (o *outbox) holdsUntil(when time.Time) bool {
	left := time.Until(when)
	if left > 0 && (o.delay == 0 || left < o.delay) {
		o.delay = left
	}
	return left > 0
}

func (s *stream) send(ctx context.Context, call grpc.ClientStream) error {
	for {
		var out outbox
		s.feed.client.updateUnlessDone(ctx, func() { s.collect(&out) })
		var due <-chan time.Time
		if out.delay > 0 {
			due = time.After(out.delay)
		}
		for _, req := range out.requests {
			if err := call.SendMsg(req); err != nil {
				return err
			}
		}
		select {
		case <-s.feed.wake:
		case <-out.resumed:
		case <-due:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *stream) collect(out *outbox) {
	for _, t := range s.feed.topics {
		s.collectTopic(out, t)
	}
	if len(s.strays) > 0 && !out.holdsUntil(s.strayPause) {
		for url, a := range s.strays {
			out.requests = append(out.requests, s.protocol.reply(url, a, s.node()))
		}
		clear(s.strays)
		s.strayPause = time.Now().Add(rejectionPause)
	}
}

func (s *stream) collectTopic(out *outbox, t *topic) {
	talk := &t.talk
	if !talk.stale && len(talk.answers) == 0 && !t.demand.pending() || out.holdsUntil(talk.notBefore) {
		return
	}
	// A pause may be waiting for the very resources that a server sends only once it is asked for these.
	reopening := t.askedBefore && !talk.opened
	if resumed := s.feed.client.pauses.check(t.kind); resumed != nil && s.aggregated && !reopening {
		if out.resumed == nil {
			out.resumed = resumed
		}
		return
	}
	if !talk.opened {
		t.prune()
	}
	// An empty first request would ask for everything.
	if wanted := talk.next(t.wanted()); talk.opened || !wanted.empty() {
		out.requests = append(out.requests, s.protocol.requests(t, wanted, s.node)...)
		t.askedBefore = true
	}
	if talk.stale {
		t.prune()
	}
	talk.stale, talk.repeat = false, false
}

// node returns the node for the next request.
func (s *stream) node() *corev3.Node {
	if s.nodeOnce && s.sentNode {
		return nil
	}
	s.sentNode = true
	return s.feed.client.opts.Node
}

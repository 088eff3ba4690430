package extproc

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// scripted is a server for one stream. It takes every message, and answers when the test says.
type scripted struct {
	t       *testing.T
	ctx     context.Context
	answers chan *procv3.ProcessingResponse
	// stalled has it take no message.
	stalled bool
}

func (s *scripted) prepare(ctx context.Context, _ *message.Request, _ controlplane.RequestMetadata) func() (stream, error) {
	s.ctx = ctx
	return func() (stream, error) { return s, nil }
}

func (s *scripted) Send(*procv3.ProcessingRequest) error {
	if s.stalled {
		<-s.ctx.Done()
	}
	return s.ctx.Err()
}

func (*scripted) CloseSend() error { return nil }

func (s *scripted) Recv() (*procv3.ProcessingResponse, error) {
	select {
	case answer, open := <-s.answers:
		if !open {
			return nil, io.EOF
		}
		return answer, nil
	case <-s.ctx.Done():
		return nil, s.ctx.Err()
	}
}

func (s *scripted) say(text string) {
	synctest.Wait()
	s.answers <- compiletest.Parse(s.t, new(procv3.ProcessingResponse), text)
}

func newTestFilter(t *testing.T, m mode) (*filter, *scripted) {
	server := &scripted{t: t, answers: make(chan *procv3.ProcessingResponse, 8)}
	// The server never ends its stream, and the bubble must outlast the wait for that.
	t.Cleanup(func() { time.Sleep(time.Minute) })
	return &filter{
		log: slog.New(slog.DiscardHandler), readers: new(readers), own: settings{server: server, mode: m},
		messageTimeout: time.Second, maxMessageTimeout: time.Minute, closeTimeout: time.Second, statusOnError: 500,
		counters: newCounters(new(stats.Store).Root(), ""),
	}, server
}

func echo(req *message.Request) (*message.Response, error) {
	data, err := message.ReadAll(req.Body, 1<<30)
	if err != nil {
		return nil, err
	}
	resp := message.NewResponse(200)
	resp.Body = message.BytesBody(data)
	return resp, nil
}

func post(t *testing.T, body message.Body) *message.Request {
	req := message.NewRequest(t.Context(), "POST", "a", "/")
	req.Body = body
	return req
}

func TestMessageTimeout(t *testing.T) {
	for name, tt := range map[string]struct {
		extensions []string
		failOpen   bool
		status     int
		after      time.Duration
	}{
		"plain":             {status: 504, after: time.Second},
		"failing open":      {failOpen: true, status: 200, after: time.Second},
		"extended":          {extensions: []string{"10"}, status: 504, after: 10 * time.Second},
		"extended twice":    {extensions: []string{"10", "20"}, status: 504, after: 10 * time.Second},
		"beyond the utmost": {extensions: []string{"61"}, status: 504, after: time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			f, server := newTestFilter(t, mode{ofRequest: {headers: true}})
			f.own.failOpen = tt.failOpen
			go func() {
				for _, seconds := range tt.extensions {
					server.say("override_message_timeout {seconds: " + seconds + "}")
				}
			}()
			start := time.Now()
			resp, err := f.RoundTrip(post(t, nil), message.HandlerFunc(echo))
			if err != nil || resp.Status != tt.status || time.Since(start) != tt.after {
				t.Fatalf("%s: %+v, %v after %v", name, resp, err, time.Since(start))
			}
			resp.Close()
		})
	}
}

func TestAnImmediateResponseInterruptsTheWaitForTheUpstream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, server := newTestFilter(t, mode{ofRequest: {headers: true}, ofResponse: {headers: true}})
		go func() {
			server.say("request_headers {}")
			server.say("immediate_response {status {code: TooManyRequests}}")
		}()
		resp, err := f.RoundTrip(post(t, nil), message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			<-req.Context().Done()
			return nil, req.Err()
		}))
		if err != nil || resp.Status != 429 {
			t.Fatalf("%+v, %v", resp, err)
		}
	})
}

// endless counts the chunks that were read of it.
type endless struct {
	message.Body
	reads int
}

func (e *endless) Next() ([]byte, error) {
	e.reads++
	return []byte(strings.Repeat("a", 100)), nil
}

func TestDuplexModeReadsNoFasterThanTheServerAndEndsWithTheClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, server := newTestFilter(t, mode{ofRequest: {headers: true, trailers: true, body: duplex}})
		server.stalled = true
		source := &endless{Body: message.BytesBody(nil)}
		req := post(t, source)
		req.Info.BufferLimit = 1000
		time.AfterFunc(time.Hour, func() { req.Cancel(message.ErrClientReset) })
		if _, err := f.RoundTrip(req, message.HandlerFunc(echo)); !errors.Is(err, message.ErrClientReset) {
			t.Errorf("ended with %v", err)
		}
		time.Sleep(2 * f.closeTimeout)
		if source.reads != 11 || server.ctx.Err() == nil {
			t.Errorf("%d chunks were read, and the stream's state is %v", source.reads, server.ctx.Err())
		}
	})
}

// stalled is a response's body that waits for its request to end.
type stalled struct {
	message.Body
	req             *message.Request
	reading, closed bool
}

func (s *stalled) Next() ([]byte, error) {
	s.reading = true
	<-s.req.Context().Done()
	s.reading = false
	return nil, io.ErrUnexpectedEOF
}

func (s *stalled) Close() { s.closed = !s.reading }

func TestClosingAResponseWaitsForWhatReadsAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, _ := newTestFilter(t, mode{ofResponse: {trailers: true, body: duplex}})
		req := post(t, nil)
		source := &stalled{req: req}
		resp, err := f.RoundTrip(req, message.HandlerFunc(func(*message.Request) (*message.Response, error) {
			resp := message.NewResponse(200)
			resp.Body = source
			return resp, nil
		}))
		if err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		if resp.Close(); !source.closed || f.readers.of(req.Info) != nil {
			t.Error("the source was not closed after its last read, or the session is still listed")
		}
	})
}

// fed is a body of the chunks that a test sends.
type fed struct {
	message.Body
	chunks  chan string
	trailer *message.Header
}

func newFed(first string) *fed {
	f := &fed{Body: message.BytesBody(nil), chunks: make(chan string, 2)}
	f.chunks <- first
	return f
}

func (f *fed) Next() ([]byte, error) {
	if chunk, open := <-f.chunks; open {
		return []byte(chunk), nil
	}
	return nil, io.EOF
}

func (f *fed) Trailer() *message.Header { return f.trailer }

func wantBody(t *testing.T, resp *message.Response, err error, want string) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Close()
	if got, err := message.ReadAll(resp.Body, 1<<20); err != nil || resp.Status != 200 || string(got) != want {
		t.Errorf("got %d %.40q, %v; want %.40q", resp.Status, got, err, want)
	}
}

func TestBufferingEndsWhenTheServerLeaves(t *testing.T) {
	for _, d := range []direction{ofRequest, ofResponse} {
		synctest.Test(t, func(t *testing.T) {
			var m mode
			m[d] = sending{headers: true, body: buffered}
			f, server := newTestFilter(t, m)
			go func() {
				server.say([...]string{ofRequest: "request_headers {}", ofResponse: "response_headers {}"}[d])
				synctest.Wait()
				close(server.answers)
			}()
			// The sender goes on only once it has seen the head of the response.
			source := newFed("ping ")
			resp, err := f.RoundTrip(post(t, source), message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
				resp := message.NewResponse(200)
				resp.Body = req.Body
				return resp, nil
			}))
			source.chunks <- "pong"
			close(source.chunks)
			wantBody(t, resp, err, "ping pong")
		})
	}
}

func TestALargeReplacementDoesNotHoldUpTheAnswerToTheTrailers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, server := newTestFilter(t, mode{ofRequest: {body: buffered, trailers: true}})
		source := newFed("short")
		source.trailer = new(message.Header)
		source.trailer.Add("x-sum", "1")
		close(source.chunks)
		req := post(t, source)
		req.Info.BufferLimit = 10
		large := strings.Repeat("a", 2*outputFactor*req.Info.BufferLimit)
		go func() {
			server.say(`request_body {response {body_mutation {body: "` + large + `"}}}`)
			server.say("request_trailers {}")
		}()
		resp, err := f.RoundTrip(req, message.HandlerFunc(echo))
		wantBody(t, resp, err, large)
	})
}

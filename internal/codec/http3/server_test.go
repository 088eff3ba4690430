package http3

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func TestRequestsAreHeldToTheRules(t *testing.T) {
	malformed, unexpected := wasReset(codeMessageError), wasClosed(codeFrameUnexpected)
	type frames = [][]byte
	for name, tt := range map[string]struct {
		frames frames
		want   string
	}{
		"valid":                    {frames{request("POST", "content-length", "2"), data("a"), data(""), data("b"), headers("x", "y")}, "200"},
		"frames of extensions":     {frames{{0x21, 1, 0}, request("POST"), {0x21, 0}, data("a")}, "200"},
		"upper case":               {frames{request("GET", "X", "y")}, malformed},
		"line break":               {frames{request("GET", "x", "a\r\nb: c")}, malformed},
		"obsolete text":            {frames{request("GET", "x", "caf\xe9")}, malformed},
		"transfer-encoding":        {frames{request("POST", "transfer-encoding", "chunked")}, malformed},
		"two hosts":                {frames{request("GET", "host", "b.test")}, malformed},
		"two paths":                {frames{request("GET", ":path", "/b")}, malformed},
		"no path":                  {frames{headers(":method", "GET", ":scheme", "https", ":authority", "a.test")}, malformed},
		"no host":                  {frames{headers(":method", "GET", ":scheme", "https", ":path", "/")}, "400"},
		"extended CONNECT":         {frames{request("CONNECT", ":protocol", "websocket")}, malformed},
		"missing body":             {frames{request("POST", "content-length", "1")}, malformed},
		"short body":               {frames{request("POST", "content-length", "2"), data("a")}, malformed},
		"long body":                {frames{request("POST", "content-length", "1"), data("a"), data("b")}, malformed},
		"pseudo-header in trailer": {frames{request("POST"), data("a"), headers(":path", "/b")}, malformed},
		"too large":                {frames{request("GET", "x", strings.Repeat("a", 2000))}, "431"},
		"far too large":            {frames{appendFrameHead(nil, frameHeaders, 1<<30)}, "431"},
		"too many":                 {frames{request("GET", "a", "", "b", "", "c", "", "d", "")}, "431"},
		"too many trailers":        {frames{request("POST"), headers("a", "", "b", "", "c", "", "d", "")}, wasReset(codeExcessiveLoad)},
		"no request":               {nil, wasReset(codeRequestIncomplete)},
		"data first":               {frames{data("a")}, unexpected},
		"data after the trailer":   {frames{request("POST"), headers("x", "y"), data("a")}, unexpected},
		"a frame of HTTP/2":        {frames{request("POST"), {0x9, 0}}, unexpected},
		"cut within a frame":       {frames{request("POST"), data("ab")[:3]}, wasClosed(codeFrameError)},
		"dynamic table":            {frames{appendFrame(nil, frameHeaders, []byte{0, 0, 0x80})}, wasClosed(codeDecompressionFailed)},
	} {
		simulate(t, name, func(t *testing.T) {
			opts := codec.DefaultOptions()
			opts.MaxHeaderCount, opts.MaxRequestHeaderBytes = 3, 1024
			r := startServer(t, opts, echo)
			equal(t, "outcome", outcome(r.send(tt.frames...)), tt.want)
			if !strings.HasPrefix(tt.want, "closed") {
				equal(t, "the next request", outcome(r.send(request("GET"))), "200")
			}
		})
	}
}

func TestControlStreamsAreHeldToTheRules(t *testing.T) {
	settings := []byte{streamControl, frameSettings, 0}
	for name, tt := range map[string]struct {
		streams [][]byte
		want    errorCode
	}{
		"no settings":       {[][]byte{{streamControl, frameGoAway, 1, 0}}, codeMissingSettings},
		"settings twice":    {[][]byte{append(settings, frameSettings, 0)}, codeFrameUnexpected},
		"setting of HTTP/2": {[][]byte{{streamControl, frameSettings, 2, 2, 0}}, codeSettingsError},
		"two streams":       {[][]byte{settings, settings}, codeStreamCreationError},
		"push":              {[][]byte{{streamPush}}, codeStreamCreationError},
		"table insertion":   {[][]byte{{streamEncoder, 0xc0, 0}}, codeEncoderStreamError},
	} {
		simulate(t, name, func(t *testing.T) {
			r := startServer(t, codec.DefaultOptions(), echo)
			for _, content := range tt.streams {
				must(must(r.peer.quic.OpenUniStream()).Write(content))
			}
			equal(t, "end", awaitClose(r.peer), wasClosed(tt.want))
		})
	}
}

func TestServerTiming(t *testing.T) {
	simulate(t, "an end that comes late is no body", func(t *testing.T) {
		r := startServer(t, codec.DefaultOptions(), func(req *message.Request) (*message.Response, error) {
			equal(t, "has a body", req.Body != nil, false)
			return message.NewResponse(204), nil
		})
		stream := r.begin(request("GET"))
		time.Sleep(endWait / 2)
		_ = stream.Close()
		equal(t, "outcome", outcome(stream), "204")
	})
	simulate(t, "slow headers", func(t *testing.T) {
		opts, start := codec.DefaultOptions(), time.Now()
		opts.RequestHeadersTimeout = 3 * time.Second
		equal(t, "outcome", outcome(startServer(t, opts, echo).begin(request("GET")[:5])), "408")
		equal(t, "time", time.Since(start).Round(time.Second), 3*time.Second)
	})
	simulate(t, "a cancelled request still gets its reply", func(t *testing.T) {
		r := startServer(t, codec.DefaultOptions(), func(req *message.Request) (*message.Response, error) {
			req.SetDeadline(message.RouteTimeout, time.Now().Add(time.Second))
			_, err := req.Body.Next()
			equal[error](t, "the body's error", err, message.RouteTimeout)
			return message.LocalReply(req, 504, "late", ""), nil
		})
		equal(t, "outcome", outcome(r.begin(request("POST"))), "504")
	})
	simulate(t, "a client that does not read", func(t *testing.T) {
		r := startServer(t, codec.DefaultOptions(), func(req *message.Request) (*message.Response, error) {
			req.SetIdleTimeout(time.Second, time.Now())
			return message.LocalReply(req, 200, strings.Repeat("a", 1<<20), ""), nil
		})
		r.send(request("GET"))
		equal[error](t, "the exchange's end", <-r.finished, message.IdleTimeout)
	})
	for name, limit := range map[string]func(*codec.Options){
		"idle timeout":     func(opts *codec.Options) { opts.IdleTimeout = time.Minute },
		"maximum duration": func(opts *codec.Options) { opts.MaxDuration = time.Minute },
	} {
		simulate(t, name, func(t *testing.T) {
			opts, start := codec.DefaultOptions(), time.Now()
			limit(&opts)
			r := startServer(t, opts, echo)
			equal(t, "outcome", outcome(r.send(request("GET"))), "200")
			equal(t, "end", awaitClose(r.peer), wasClosed(codeNoError))
			equal(t, "time", time.Since(start).Round(time.Second), time.Minute+opts.DrainTimeout+opts.DelayedClose)
		})
	}
}

func TestResetStreamsCountUntilTheirWorkHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		opts, release := codec.DefaultOptions(), make(chan struct{})
		opts.HTTP3.QUIC.MaxStreams = 1
		r := startServer(t, opts, func(req *message.Request) (*message.Response, error) {
			<-release
			return nil, req.Err()
		})
		stream := r.send(request("GET"))
		time.Sleep(time.Second)
		reset(stream, codeRequestCancelled)
		time.Sleep(time.Second)
		_, err := r.peer.quic.OpenStream()
		_, limited := errors.AsType[*quic.StreamLimitReachedError](err)
		equal(t, "another stream is refused", limited, true)
		close(release)
		equal(t, "the exchange's end", <-r.finished, message.ErrClientReset)
		must(r.peer.quic.OpenStreamSync(t.Context()))
	})
}

func TestDrainingRefusesOnlyWhatComesAfterTheLastGoAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startServer(t, codec.DefaultOptions(), echo)
		control := must(r.peer.quic.AcceptUniStream(t.Context()))
		must(io.ReadFull(control, make([]byte, len("\x00\x04\x00"))))
		wantGoAway := func(id uint64) {
			kind, payload, _ := readFrame(control)
			equal(t, "frame", string(appendFrame(nil, kind, payload)), string(goAway(id)))
		}
		r.Drain()
		wantGoAway(maxRequestID)
		crossing := r.begin(request("POST"))
		wantGoAway(streamIDStep)
		equal(t, "a late request", outcome(r.send(request("GET"))), wasReset(codeRequestRejected))
		time.Sleep(time.Minute)
		_ = crossing.Close()
		equal(t, "a request that crossed the first", outcome(crossing), "200")
		equal(t, "end", awaitClose(r.peer), wasClosed(codeNoError))
	})
}

func TestRapidResetsEndTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startServer(t, codec.DefaultOptions(), func(req *message.Request) (*message.Response, error) {
			<-req.Context().Done()
			return nil, req.Err()
		})
		resets := 0
		for ; resets < 3000; resets++ {
			stream, err := r.peer.quic.OpenStreamSync(t.Context())
			if err != nil {
				break
			}
			_, _ = stream.Write(request("POST", "content-length", "1"))
			synctest.Wait()
			reset(stream, codeRequestCancelled)
			for len(r.finished) > 0 {
				<-r.finished
			}
		}
		equal(t, "the connection", awaitClose(r.peer), wasClosed(codeExcessiveLoad))
		equal(t, "a thousand resets were put up with", resets > 1000, true)
		for len(r.finished) > 0 {
			<-r.finished
			synctest.Wait()
		}
	})
}

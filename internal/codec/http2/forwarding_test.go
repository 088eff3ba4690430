package http2

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing/synctest"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http1"
	"github.com/sendling/sendling/internal/message"
)

// This file joins a server of ours to a client of ours, in either version and inside a bubble,
// and compares what passes between them with what net/http reads at the far end.

type httpVersion struct {
	name      string
	newServer func(net.Conn, []byte, *codec.Options, codec.Service) codec.ServerConn
	newClient func(net.Conn, *codec.Options, codec.ConnOwner) codec.ClientConn
}

var (
	version1 = &httpVersion{"HTTP1", http1.NewServer, http1.NewClient}
	version2 = &httpVersion{"HTTP2", NewServer, NewClient}
)

func withTrailers(o *codec.Options) { o.HTTP1.EnableTrailers = true }

// describeFields leaves out what concerns one hop, and what net/http edits.
func describeFields(fields http.Header) string {
	kept := make(map[string][]string)
	for name, values := range fields {
		switch name = strings.ToLower(name); {
		case name == "cookie":
			kept[name] = []string{strings.Join(values, "; ")}
		case len(values) > 0 && !codec.IsFramingField(name) && !slices.Contains([]string{"te", "trailer", "expect", "cache-control"}, name):
			kept[name] = values
		}
	}
	return fmt.Sprintf("%q", kept)
}

func describeMessage(start string, header http.Header, body []byte, trailer http.Header) string {
	return fmt.Sprintf("%s %s %q %s", start, describeFields(header), body, describeFields(trailer))
}

func asNetHTTP(h *message.Header) http.Header {
	fields := make(http.Header)
	if h != nil {
		for _, f := range h.Fields() {
			fields.Add(f.Name, f.Value)
		}
	}
	return fields
}

// ledger has the messages that were seen in full on either side.
type ledger struct {
	mu             sync.Mutex
	accepted, read []string
	// filled are those that failed only after the whole of their declared length.
	filled []string
}

func (l *ledger) add(list *[]string, description string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	*list = append(*list, description)
}

// compare returns what only net/http read, and what only we accepted.
func (l *ledger) compare() (invented, lost []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	lost = slices.Clone(l.accepted)
	for _, description := range l.read {
		if i := slices.Index(lost, description); i >= 0 {
			lost = slices.Delete(lost, i, i+1)
		} else if !slices.Contains(l.filled, description) {
			invented = append(invented, description)
		}
	}
	return invented, lost
}

// witness enters a message once its body, which may be nil, has passed on its way to a peer that speaks to.
func (l *ledger) witness(start string, header *message.Header, length int64, body message.Body, to *httpVersion) message.Body {
	fields := asNetHTTP(header)
	if body == nil {
		l.add(&l.accepted, describeMessage(start, fields, nil, nil))
		return nil
	}
	var data []byte
	return &watchedBody{body, func(chunk []byte, err error) {
		if data = append(data, chunk...); int64(len(data)) == length {
			l.add(&l.filled, describeMessage(start, fields, data, nil))
		}
		if errors.Is(err, io.EOF) {
			trailer := body.Trailer()
			if to == version1 && length >= 0 {
				trailer = nil // Only chunks can be followed by one.
			}
			l.add(&l.accepted, describeMessage(start, fields, data, asNetHTTP(trailer)))
		}
	}}
}

type watchedBody struct {
	message.Body
	saw func(chunk []byte, err error)
}

func (b *watchedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	b.saw(chunk, err)
	return chunk, err
}

// pipes is a listener, and closes every connection that it made along with itself.
type pipes struct {
	net.Listener
	arrivals chan net.Conn
	closed   chan struct{}
}

func newPipes() *pipes { return &pipes{arrivals: make(chan net.Conn), closed: make(chan struct{})} }

func (p *pipes) pair() (near, far net.Conn) {
	near, far = net.Pipe()
	go func() {
		<-p.closed
		near.Close()
		far.Close()
	}()
	return near, far
}

func (p *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.arrivals:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

// Close is for net/http, which calls it after Accept has failed.
func (*pipes) Close() error { return nil }

// serve returns the client's end of a connection to a server of ours.
func (p *pipes) serve(v *httpVersion, handle message.HandlerFunc) net.Conn {
	near, far := p.pair()
	go func() {
		defer far.Close()
		_ = v.newServer(far, nil, options(withTrailers), newService(handle)).Serve()
	}()
	return near
}

// forwardRequests sends input, size bytes at a time, through us to net/http's server. Connections
// to that are reused, so that whatever one message leaves behind would be read as another.
func forwardRequests(from, to *httpVersion, input []byte, size int) *ledger {
	l, network := new(ledger), newPipes()
	defer close(network.closed)
	origin := &http.Server{
		Protocols: new(http.Protocols), DisableGeneralOptionsHandler: true, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if body, err := io.ReadAll(r.Body); err == nil {
				l.add(&l.read, describeMessage(fmt.Sprintf("%q", []string{r.Method, r.Host, r.RequestURI}), r.Header, body, r.Trailer))
			}
		}),
	}
	origin.Protocols.SetHTTP1(to == version1)
	origin.Protocols.SetUnencryptedHTTP2(to == version2)
	go func() { _ = origin.Serve(network) }()

	var mu sync.Mutex
	var upstream codec.ClientConn
	reserve := func() codec.ClientConn {
		mu.Lock()
		defer mu.Unlock()
		for upstream == nil || !upstream.Reserve() {
			near, far := network.pair()
			go func() { network.arrivals <- far }()
			upstream = to.newClient(near, options(withTrailers), newOwner())
		}
		return upstream
	}
	client := network.serve(from, func(req *message.Request) (*message.Response, error) {
		if req.IsTunnel() {
			return respond(403, nil)
		}
		req.Body = l.witness(fmt.Sprintf("%q", []string{req.Method, req.Authority, req.Path}), &req.Header, req.ContentLength, req.Body, to)
		return reserve().RoundTrip(req)
	})
	go func() { _, _ = io.Copy(io.Discard, client) }()
	if from == version2 {
		input = append(script(func(p *peer) { _ = p.WriteSettings() }), input...)
		_, _ = io.WriteString(client, Preface)
	}
	for piece := range slices.Chunk(input, size) {
		_, _ = client.Write(piece)
	}
	synctest.Wait()
	return l
}

// answer plays an upstream that takes one request, sends output size bytes at a time, and hangs up.
func answer(v *httpVersion, conn net.Conn, output []byte, size int) {
	defer conn.Close()
	if v == version1 {
		_, _ = http.ReadRequest(bufio.NewReader(conn))
	} else {
		_, _ = io.CopyN(io.Discard, conn, int64(len(Preface)))
		framer := http2.NewFramer(conn, conn)
		_ = framer.WriteSettings()
		for f, err := framer.ReadFrame(); err == nil && f.Header().Type != http2.FrameHeaders; {
			f, err = framer.ReadFrame()
		}
	}
	go func() { _, _ = io.Copy(io.Discard, conn) }()
	for piece := range slices.Chunk(output, size) {
		_, _ = conn.Write(piece)
	}
}

// forwardResponses has net/http ask with each method on one connection, all at once if that is
// HTTP/1.1, and an upstream give the answer at the same index.
func forwardResponses(from, to *httpVersion, methods []string, answers [][]byte, size int) *ledger {
	l, network := new(ledger), newPipes()
	defer close(network.closed)
	client := network.serve(to, func(req *message.Request) (*message.Response, error) {
		near, far := network.pair()
		go answer(from, far, answers[len(req.Path)-1], size)
		upstream := from.newClient(near, options(withTrailers), newOwner())
		upstream.Reserve()
		resp, err := upstream.RoundTrip(req)
		if err != nil {
			resp = message.NewResponse(502)
		}
		body, start := resp.Body, fmt.Sprint(req.Path, " ", resp.Status)
		if req.Method == "HEAD" || resp.Status == 204 || resp.Status == 304 {
			body = nil
		}
		if body = l.witness(start, &resp.Header, resp.ContentLength, body, to); body != nil {
			resp.Body = body
		}
		return resp, nil
	})

	var requests []*http.Request
	for i, method := range methods {
		req, _ := http.NewRequest(method, "http://a"+strings.Repeat("/", i+1), nil)
		requests = append(requests, req)
	}
	ask := finalResponses(client)
	if to == version2 {
		conn, _ := (&http2.Transport{AllowHTTP: true, DisableCompression: true}).NewClientConn(client) //nolint:staticcheck // net/http takes only a connection that it dialled.
		ask = conn.RoundTrip
	} else {
		go func() {
			for _, req := range requests {
				_ = req.Write(client)
			}
		}()
	}
	for _, req := range requests {
		resp, err := ask(req)
		if err != nil {
			continue
		}
		// Over HTTP/2, net/http misses the body whose length a 304 may give, though it has none.
		if body, err := io.ReadAll(resp.Body); err == nil || resp.StatusCode == 304 {
			l.add(&l.read, describeMessage(fmt.Sprint(req.URL.Path, " ", resp.StatusCode), resp.Header, body, resp.Trailer))
		}
		resp.Body.Close()
	}
	synctest.Wait()
	return l
}

// finalResponses reads the next response on conn that is not interim.
func finalResponses(conn net.Conn) func(*http.Request) (*http.Response, error) {
	in := bufio.NewReader(conn)
	return func(req *http.Request) (*http.Response, error) {
		for {
			if resp, err := http.ReadResponse(in, req); err != nil || resp.StatusCode >= 200 {
				return resp, err
			}
		}
	}
}

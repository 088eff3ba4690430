package scrub

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/coding"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proptest"
)

// pieces is a body that ends with err once it has nothing more.
type pieces struct {
	left    [][]byte
	err     error
	trailer *message.Header
	// drained is true once err has been given.
	drained bool
}

func (p *pieces) Next() (chunk []byte, _ error) {
	if len(p.left) == 0 {
		p.drained = true
		return nil, p.err
	}
	chunk, p.left = p.left[0], p.left[1:]
	return chunk, nil
}

func (p *pieces) Write(data []byte) (int, error) {
	p.left = append(p.left, slices.Clone(data))
	return len(data), nil
}

func (*pieces) Ready() bool                { return true }
func (p *pieces) Trailer() *message.Header { return p.trailer }
func (*pieces) Close()                     {}

func bodyOf(err error, texts ...string) *pieces {
	p := &pieces{err: err}
	for _, text := range texts {
		p.left = append(p.left, []byte(text))
	}
	return p
}

func headerOf(pairs ...string) (h message.Header) {
	for pair := range slices.Chunk(pairs, 2) {
		h.Add(pair[0], pair[1])
	}
	return h
}

func replyOf(status int, body message.Body, header ...string) *message.Response {
	return &message.Response{Status: status, Body: body, Header: headerOf(header...), ContentLength: 99}
}

func readScrubbed(req *message.Request, resp *message.Response) (string, error) {
	scrubber, _ := scrubberOf(token)
	if err := scrubber.Reply(req, resp); err != nil {
		return "", err
	}
	data, err := message.ReadAll(resp.Body, 1<<20)
	return string(data), err
}

type compressor interface {
	io.WriteCloser
	Flush() error
}

// compressors has each under a name that starts with its coding.
func compressors() map[string]func(io.Writer) compressor {
	return map[string]func(io.Writer) compressor{
		"gzip":         func(w io.Writer) compressor { return gzip.NewWriter(w) },
		"gzip members": func(w io.Writer) compressor { return &memberWriter{gzip.NewWriter(w), w} },
		"deflate":      func(w io.Writer) compressor { return zlib.NewWriter(w) },
		"deflate bare": func(w io.Writer) compressor { c, _ := flate.NewWriter(w, 5); return c },
		"br":           func(w io.Writer) compressor { return brotli.NewWriter(w) },
		"zstd":         func(w io.Writer) compressor { c, _ := zstd.NewWriter(w); return c },
	}
}

// memberWriter makes a gzip member of each event, as servers do that compress them one by one.
type memberWriter struct {
	*gzip.Writer
	to io.Writer
}

func (w *memberWriter) Flush() error {
	defer w.Reset(w.to)
	return w.Close()
}

func TestNoPartOfACompressedBodyPassesForTheWhole(t *testing.T) {
	for name, compress := range compressors() {
		var coded bytes.Buffer
		w := compress(&coded)
		_, _ = io.WriteString(w, "first ")
		_ = w.Flush()
		flushed := coded.Len()
		_, _ = io.WriteString(w, "second")
		_ = w.Close()
		for size := 1; size <= coded.Len(); size++ {
			resp := replyOf(200, bodyOf(io.EOF, coded.String()[:size]), "content-encoding", strings.Fields(name)[0])
			whole := size == coded.Len() || size == flushed && name == "gzip members"
			if text, err := readScrubbed(new(message.Request), resp); (err == nil) != whole {
				t.Errorf("%s: %d of %d bytes gave %q, %v", name, size, coded.Len(), text, err)
			}
		}
	}
}

func TestFlushedPiecesAreDecodedAtOnce(t *testing.T) {
	for name, compress := range compressors() {
		t.Run(name, func(t *testing.T) {
			source := &pieces{err: errors.New("it would have waited"), trailer: new(headerOf("content-digest", "old", "echo", token))}
			resp := replyOf(200, source, "content-encoding", strings.Fields(name)[0], "etag", `"1"`, "content-md5", "old", "content-length", "99")
			scrubber, seen := scrubberOf(token)
			// The second is another injector in the same chain.
			if err := errors.Join(scrubber.Reply(new(message.Request), resp), scrubber.Reply(new(message.Request), resp)); err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			if want := headerOf("etag", `"1"`); !slices.Equal(resp.Header.Fields(), want.Fields()) || resp.ContentLength != message.UnknownLength {
				t.Errorf("header = %v, length %d", resp.Header.Fields(), resp.ContentLength)
			}
			w, r := compress(source), message.BodyReader(resp.Body)
			for _, event := range []string{"data: 1\n\n", "data: " + token + "\n\n", strings.Repeat("long ", 30_000)} {
				_, _ = io.WriteString(w, event)
				_ = w.Flush()
				got := make([]byte, len(event))
				if _, err := io.ReadFull(r, got); err != nil || source.drained || string(got) != strings.ReplaceAll(event, token, blanks(token)) {
					t.Fatalf("read %.40q, %v; waited for more: %t", got, err, source.drained)
				}
			}
			_ = w.Close()
			source.err = io.EOF
			if rest, err := io.ReadAll(r); len(rest) > 0 || err != nil {
				t.Fatalf("the end is %q, %v", rest, err)
			}
			if got, want := resp.Body.Trailer().Fields(), headerOf("echo", blanks(token)); !slices.Equal(got, want.Fields()) || seen.replaced != 2 {
				t.Errorf("trailer = %v after %d replacements", got, seen.replaced)
			}
		})
	}
}

func TestWhatCannotBeReadFailsClosed(t *testing.T) {
	var zipped bytes.Buffer
	w := zlib.NewWriter(&zipped)
	_, _ = io.WriteString(w, "text ")
	_ = w.Close()
	lost, get, upgrade := errors.New("lost"), &message.Request{Method: "GET"}, &message.Request{Upgrade: "websocket"}
	coded := func(status int, coding string, body message.Body) *message.Response {
		return replyOf(status, body, "content-encoding", coding)
	}
	const hugeWindow = "\x28\xb5\x2f\xfd\x00\x88\x09\x00\x00a"
	for name, tt := range map[string]struct {
		req  *message.Request
		resp *message.Response
		text string
		err  error
	}{
		"unknown":          {get, coded(200, "compress", bodyOf(io.EOF, token)), "", errUnknownCoding},
		"no coding":        {get, coded(200, "UTF-8", bodyOf(io.EOF, token)), blanks(token), nil},
		"stacked":          {get, coded(200, "gzip, br", bodyOf(io.EOF, token)), "", errStackedCoding},
		"range":            {get, coded(206, "gzip", bodyOf(io.EOF, token)), "", errCodedRange},
		"mislabelled":      {get, coded(200, "gzip", bodyOf(io.EOF, token)), "", coding.ErrUndecodable},
		"more after":       {get, coded(200, "deflate", bodyOf(io.EOF, zipped.String(), token)), "text ", coding.ErrUndecodable},
		"truncated":        {get, coded(200, "deflate", bodyOf(io.EOF, zipped.String()[:zipped.Len()-2])), "text ", coding.ErrUndecodable},
		"huge window":      {get, coded(200, "zstd", bodyOf(io.EOF, hugeWindow)), "", coding.ErrUndecodable},
		"small window":     {get, coded(200, "zstd", bodyOf(io.EOF, strings.Replace(hugeWindow, "\x88", "\x08", 1))), "a", nil},
		"coded and lost":   {get, coded(200, "br", bodyOf(lost)), "", lost},
		"empty":            {get, coded(200, "gzip", bodyOf(io.EOF)), "", nil},
		"no body":          {get, coded(304, "compress", nil), "", nil},
		"lost in a secret": {get, replyOf(200, bodyOf(lost, "key ", token[:20])), "key ", lost},
		"gRPC compressed":  {get, replyOf(200, bodyOf(io.EOF, "\x00\x00\x00\x00\x01!\x01\x00\x00\x00\x01?"), "content-type", "application/grpc"), "\x00\x00\x00\x00\x01!", errEnvelope},
		"extension":        {upgrade, replyOf(101, bodyOf(io.EOF), webSocketExtensions, "permessage-deflate"), "", errExtension},
		"frame compressed": {upgrade, replyOf(101, bodyOf(io.EOF, "\xc1\x01a")), "", errFrame},
		"frame masked":     {upgrade, replyOf(101, bodyOf(io.EOF, "\x81\x81abcde")), "", errFrame},
		"stray fragment":   {upgrade, replyOf(101, bodyOf(io.EOF, "\x80\x01a")), "", errFrame},
	} {
		if text, err := readScrubbed(tt.req, tt.resp); text != tt.text || !errors.Is(err, tt.err) {
			t.Errorf("%s: read %q, %v; want %q, %v", name, text, err, tt.text, tt.err)
		}
	}
}

func TestHeadDescribesTheDecodedBody(t *testing.T) {
	resp := replyOf(200, nil, "content-encoding", "gzip", "accept-ranges", "bytes")
	if _, err := readScrubbed(&message.Request{Method: "HEAD"}, resp); err != nil || resp.Header.Len() > 0 || resp.ContentLength != message.UnknownLength {
		t.Errorf("header = %v, length %d, %v", resp.Header.Fields(), resp.ContentLength, err)
	}
}

func TestRequestsAskForWhatCanBeRead(t *testing.T) {
	scrubber, _ := scrubberOf(token)
	for _, tt := range []struct{ sent, want []string }{
		{nil, nil},
		{[]string{"accept-encoding", "dcb, GZIP;q=0.5, *", "accept-encoding", "zstd"}, []string{"accept-encoding", "GZIP;q=0.5, zstd"}},
		{[]string{"accept-encoding", "compress, identity;q=0"}, []string{"accept-encoding", "identity"}},
		{[]string{"range", "bytes=1-", "accept-encoding", "gzip"}, []string{"range", "bytes=1-", "accept-encoding", "identity"}},
		{[]string{"grpc-accept-encoding", "gzip", webSocketExtensions, "permessage-deflate"}, []string{"grpc-accept-encoding", "identity"}},
	} {
		req, want := &message.Request{Header: headerOf(tt.sent...)}, headerOf(tt.want...)
		if scrubber.Prepare(req); !slices.Equal(req.Header.Fields(), want.Fields()) {
			t.Errorf("%q became %v", tt.sent, req.Header.Fields())
		}
	}
}

func TestTheEndOfAMessageIsNotHeldBack(t *testing.T) {
	waiting := errors.New("it would have waited")
	for sent, kind := range map[string]struct {
		upgrade string
		status  int
	}{"\x00\x00\x00\x00\x03tok": {"", 200}, "\x81\x03tok": {"websocket", 101}} {
		resp := replyOf(kind.status, bodyOf(waiting, sent[:len(sent)-1], "k"), "content-type", "application/grpc+proto")
		if got, _ := readScrubbed(&message.Request{Upgrade: kind.upgrade}, resp); got != sent {
			t.Errorf("read %q, want %q", got, sent)
		}
	}
}

// messagesIn returns the data messages and the control frames, each after its opcode.
func messagesIn(wire []byte) (data, control []string) {
	var partial []byte
	for len(wire) > 0 {
		first, size, rest := wire[0], int(wire[1]), wire[2:]
		switch size {
		case 126:
			size, rest = int(binary.BigEndian.Uint16(rest)), rest[2:]
		case 127:
			size, rest = int(binary.BigEndian.Uint64(rest)), rest[8:]
		}
		payload := rest[:size]
		if wire = rest[size:]; first&0x08 != 0 {
			control = append(control, string(append([]byte{first}, payload...)))
			continue
		}
		if first&0x0f != 0 {
			partial = append(partial, first&0x0f)
		}
		if partial = append(partial, payload...); first&0x80 != 0 {
			data, partial = append(data, string(partial)), nil
		}
	}
	return data, control
}

func TestWebSocketMessagesSurviveAnyFraming(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		var server webSocket
		var wantData, wantControl []string
		parts := rapid.SampledFrom([]string{token, "tok", " ", strings.Repeat("-", 130), strings.Repeat(".", 66_000)})
		for range rapid.IntRange(1, 3).Draw(t, "messages") {
			text := strings.Join(rapid.SliceOfN(parts, 0, 4).Draw(t, "text"), "")
			wantData = append(wantData, "\x01"+strings.ReplaceAll(text, token, blanks(token)))
			fragments, first := cut(t, []byte(text)), byte(1)
			for i, fragment := range fragments {
				if i == len(fragments)-1 {
					first |= finalBit
				}
				server.appendFrame(first, fragment)
				if first = 0; rapid.Bool().Draw(t, "ping") {
					server.appendFrame(0x89, []byte(token))
					wantControl = append(wantControl, "\x89"+blanks(token))
				}
			}
		}
		got, err := readScrubbed(&message.Request{Upgrade: "websocket"}, replyOf(101, &pieces{left: cut(t, server.out), err: io.EOF}))
		if data, control := messagesIn([]byte(got)); err != nil || !slices.Equal(data, wantData) || !slices.Equal(control, wantControl) {
			t.Fatalf("read %.60q and %q, %v", data, control, err)
		}
	})
}

func TestADecoderKeepsNothingOfAnAbandonedReply(t *testing.T) {
	for name, compress := range compressors() {
		reply := func(text string) *message.Response {
			coded := bodyOf(io.EOF)
			w := compress(coded)
			_, _ = io.WriteString(w, text)
			_ = w.Close()
			return replyOf(200, coded, "content-encoding", strings.Fields(name)[0])
		}
		for range 5 {
			scrubber, _ := scrubberOf(token)
			abandoned := reply(strings.Repeat("another client's ", 20000))
			if err := scrubber.Reply(new(message.Request), abandoned); err != nil {
				t.Fatal(err)
			}
			_, _ = abandoned.Body.Next()
			abandoned.Close()
			next := reply("ours")
			if got, err := readScrubbed(new(message.Request), next); got != "ours" || err != nil {
				t.Fatalf("%s: %.40q, %v", name, got, err)
			}
			next.Close()
		}
	}
}

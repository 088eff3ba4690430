//go:build !race

package scrub

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

// recorded is a body that can be rewound, and allocates nothing.
type recorded struct {
	pieces
	left []byte
}

func (r *recorded) Next() (chunk []byte, err error) {
	n := min(len(r.left), 16<<10)
	if chunk, r.left = r.left[:n], r.left[n:]; len(r.left) == 0 {
		err = io.EOF
	}
	return chunk, err
}

// exchange returns a function that has one reply of size bytes scrubbed. coding may be empty.
func exchange(tb testing.TB, size int, coding string) func() {
	var text bytes.Buffer
	for random := rand.New(rand.NewPCG(1, 2)); text.Len() < size; {
		fmt.Fprintf(&text, `{"id":%d,"sha":"%016x%016x","state":"open"},`, random.Uint32(), random.Uint64(), random.Uint64())
	}
	data := text.Bytes()[:size]
	if coding != "" {
		var coded bytes.Buffer
		w := compressors()[coding](&coded)
		_, _ = w.Write(data)
		_ = w.Close()
		data = coded.Bytes()
	}
	scrubber, _ := scrubberOf(token)
	req, source := &message.Request{Method: "GET"}, new(recorded)
	return func() {
		req.Header.Reset()
		req.Header.Add("accept-encoding", "gzip, deflate, br")
		scrubber.Prepare(req)
		resp := message.NewResponse(200)
		defer resp.Close()
		resp.Body, source.left = source, data
		resp.Header.Add("content-type", "application/json; charset=UTF-8")
		resp.Header.Add("date", "Tue, 15 Nov 1994 08:12:31 GMT")
		resp.Header.Add("etag", `"33a64df551425fcc55e4d42a148795d9f25f89d4"`)
		if coding != "" {
			resp.Header.Add("content-encoding", coding)
		}
		err, read := scrubber.Reply(req, resp), 0
		for err == nil {
			var chunk []byte
			chunk, err = resp.Body.Next()
			read += len(chunk)
		}
		if read != size {
			tb.Fatalf("%d bytes and then %v, want %d", read, err, size)
		}
	}
}

func TestAPlainReplyAllocatesOnlyItsBody(t *testing.T) {
	if n := testing.AllocsPerRun(100, exchange(t, 1<<10, "")); n > 1 {
		t.Errorf("%v allocations, want 1", n)
	}
}

func BenchmarkReply(b *testing.B) {
	for _, coding := range []string{"", "gzip", "br", "zstd"} {
		for _, size := range []int{1 << 10, 1 << 20} {
			b.Run(fmt.Sprint(coding, size), func(b *testing.B) {
				once := exchange(b, size, coding)
				b.ReportAllocs()
				for b.Loop() {
					once()
				}
			})
		}
	}
}

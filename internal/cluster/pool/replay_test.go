package pool

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

// fedBody yields what it is fed, in a buffer that it reuses, and ends with trailers.
type fedBody struct {
	feed    chan string
	buffer  []byte
	trailer message.Header
	closes  int
}

func newFedBody(chunks ...string) *fedBody {
	b := &fedBody{feed: make(chan string, len(chunks))}
	for _, chunk := range chunks {
		b.feed <- chunk
	}
	return b
}

func (b *fedBody) Next() ([]byte, error) {
	chunk, more := <-b.feed
	if !more {
		return nil, io.EOF
	}
	b.buffer = append(b.buffer[:0], chunk...)
	return b.buffer, nil
}

func (b *fedBody) Ready() bool              { return len(b.feed) > 0 }
func (b *fedBody) Trailer() *message.Header { return &b.trailer }
func (b *fedBody) Close()                   { b.closes++ }

func wantChunk(t *testing.T, body message.Body, want string, wantErr error) {
	t.Helper()
	if got, err := body.Next(); string(got) != want || !errors.Is(err, wantErr) {
		t.Errorf("Next = %.20q, %v; want %.20q, %v", got, err, want, wantErr)
	}
}

func TestRefusedStream(t *testing.T) {
	refused := &message.UpstreamError{Reason: message.RefusedStream, Sent: true}
	tests := map[string]struct {
		body     string
		failure  error
		replayed bool
	}{
		"is replayed with its body": {strings.Repeat("x", maxKeptBody), refused, true},
		"unless that is too large":  {strings.Repeat("x", maxKeptBody+1), refused, false},
		"unlike one that is lost":   {"x", &message.UpstreamError{Reason: message.ConnectionTerminated, Sent: true}, false},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			run(t, "", func(r *rig) {
				r.http2 = true
				c := r.sendBody(multiplexed, newFedBody(tt.body))
				r.settle()
				wantChunk(r.t, c.req.Body, tt.body, nil)
				if c.finish(tt.failure); c.done == tt.replayed {
					r.t.Fatalf("done = %v with %v", c.done, c.err)
				}
				if tt.replayed {
					r.settle()
					wantChunk(r.t, c.req.Body, tt.body, nil)
					// A burst beyond the upstream's limit on streams costs no connection.
					r.want("connection", c.conn(), 0)
				}
			})
		})
	}
}

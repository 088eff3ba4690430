package callout

import (
	"iter"
	"strconv"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// Forwarding says which headers a server sees.
type Forwarding struct {
	// Allowed is nil if all are.
	Allowed, Disallowed matcher.Strings
}

// Forwards reports whether a header of this name is shown.
func (f Forwarding) Forwards(name string) bool {
	return (f.Allowed == nil || f.Allowed.Match(name)) && !f.Disallowed.Match(name)
}

// Request yields what is shown of req's pseudo-headers and headers.
func (f Forwarding) Request(req *message.Request) iter.Seq2[string, string] {
	return f.fields(&req.Header, [][2]string{
		{":authority", req.Authority}, {":path", req.Path}, {":method", req.Method}, {":scheme", route.Scheme(req)},
	})
}

// Response yields what is shown of resp's status and headers.
func (f Forwarding) Response(resp *message.Response) iter.Seq2[string, string] {
	return f.fields(&resp.Header, [][2]string{{":status", strconv.Itoa(resp.Status)}})
}

// Trailer yields what is shown of trailers.
func (f Forwarding) Trailer(trailer *message.Header) iter.Seq2[string, string] {
	return f.fields(trailer, nil)
}

func (f Forwarding) fields(header *message.Header, pseudo [][2]string) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for _, field := range pseudo {
			if field[1] != "" && f.Forwards(field[0]) && !yield(field[0], field[1]) {
				return
			}
		}
		for _, field := range header.Fields() {
			if !isCredential(field) && f.Forwards(field.Name) && !yield(field.Name, field.Value) {
				return
			}
		}
	}
}

func isCredential(field message.Field) bool { return field.Secrecy == message.Credential }

package scrub

import (
	"errors"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

const webSocketExtensions = "sec-websocket-extensions"

var errExtension = errors.New("it uses a WebSocket extension that was not offered")

// Prepare has req ask only for what can be read, and scrubs its 1xx replies.
func (s Scrubber) Prepare(req *message.Request) {
	limitCodings(&req.Header)
	req.Header.Del(webSocketExtensions)
	for _, name := range [...]string{"grpc-accept-encoding", "connect-accept-encoding"} {
		if req.Header.Has(name) {
			req.Header.Set(name, "identity")
		}
	}
	if interim := req.Interim; interim != nil {
		req.Interim = func(status int, header *message.Header) {
			s.header(header)
			interim(status, header)
		}
	}
}

// Reply scrubs resp's headers, and has its body and trailers scrubbed as they are read. A tunnel
// is taken for a WebSocket. After an error, which quotes nothing of it, resp must not be passed on.
func (s Scrubber) Reply(req *message.Request, resp *message.Response) error {
	var framing framing
	if req.AcceptsTunnel(resp.Status) {
		if resp.Header.Get(webSocketExtensions) != "" {
			return errExtension
		}
		framing = &webSocket{payload: stream{Scrubber: s}}
	} else {
		if err := decode(req, resp, s.Observer); err != nil {
			return err
		}
		if resp.Body != nil && compressesMessages(resp) {
			return errMessageCoding
		}
		if hasEnvelopes(resp) {
			framing = &envelopes{text: stream{Scrubber: s}}
		}
	}
	s.header(&resp.Header)
	if resp.Body != nil {
		b := &body{Body: resp.Body, text: stream{Scrubber: s}, framing: framing}
		if framing == nil {
			b.framing = &b.text
		}
		resp.Body = b
	}
	return nil
}

// header takes nil too.
func (s Scrubber) header(h *message.Header) {
	if h == nil {
		return
	}
	fields := h.Fields()
	for i := range fields {
		fields[i].Name, fields[i].Value = s.text(fields[i].Name), s.text(fields[i].Value)
	}
}

// framing scrubs a body, knowing where the messages in it end.
type framing interface {
	// scrub is [stream.feed]. With an error, it returns what came before the fault.
	scrub(chunk []byte, last bool) ([]byte, error)
}

func (s *stream) scrub(chunk []byte, last bool) ([]byte, error) { return s.feed(chunk, last), nil }

// body gives one chunk, which may be empty, for each of its source's, and so is ready when that is.
type body struct {
	message.Body
	// text is the framing of a body that has no other.
	text    stream
	framing framing
	err     error
	trailer *message.Header
}

func (b *body) Next() ([]byte, error) {
	if b.err != nil {
		return nil, b.err
	}
	chunk, err := b.Body.Next()
	// A body that is cut short never gives up its tail, which may be most of a secret.
	chunk, fault := b.framing.scrub(chunk, bodyedit.IsEnd(err))
	switch b.err = err; {
	case fault != nil:
		b.text.Observer.Unreadable(fault)
		b.err = cutShort(fault)
	case bodyedit.IsEnd(err):
		b.trailer = b.Body.Trailer()
		b.text.header(b.trailer)
	}
	return chunk, b.err
}

func (b *body) Ready() bool              { return b.err != nil || b.Body.Ready() }
func (b *body) Trailer() *message.Header { return b.trailer }

func cutShort(why error) error {
	return &message.UpstreamError{Reason: message.ProtocolError, Sent: true, Err: why}
}

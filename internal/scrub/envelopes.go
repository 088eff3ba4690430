package scrub

import (
	"encoding/binary"
	"errors"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

var (
	errEnvelope      = errors.New("a gRPC message in it is compressed or malformed")
	errMessageCoding = errors.New("its gRPC messages are compressed, as some servers' are whenever the client's are")
)

func hasEnvelopes(resp *message.Response) bool {
	kind := resp.Header.Get("content-type")
	startsWith := func(prefix string) bool {
		return len(kind) >= len(prefix) && strings.EqualFold(kind[:len(prefix)], prefix)
	}
	return resp.Status == 200 && (startsWith("application/connect+") || startsWith("application/grpc") && !startsWith("application/grpc-web-text"))
}

func compressesMessages(resp *message.Response) bool {
	for _, name := range [...]string{"grpc-encoding", "connect-content-encoding"} {
		if coding := resp.Header.Get(name); coding != "" && coding != "identity" {
			return true
		}
	}
	return false
}

// envelopes follows the messages of gRPC, gRPC-Web and Connect, each of which has a byte of flags
// and four of length before it. The end of one is never held back, since the server may be
// waiting for its answer.
type envelopes struct {
	text stream
	// prefix has the first filled bytes of the next message's.
	prefix [5]byte
	filled int
	// left is what is still to come of the current message.
	left int64
}

func (e *envelopes) scrub(chunk []byte, last bool) ([]byte, error) {
	const trailerFlags = 0x80 | 0x02 // Of gRPC-Web, and of Connect.
	for rest := chunk; len(rest) > 0; {
		if e.left > 0 {
			n := min(e.left, int64(len(rest)))
			e.left, rest = e.left-n, rest[n:]
			continue
		}
		if e.filled == 0 && rest[0]&^trailerFlags != 0 {
			return e.text.feed(chunk[:len(chunk)-len(rest)], false), errEnvelope
		}
		n := copy(e.prefix[e.filled:], rest)
		if e.filled, rest = e.filled+n, rest[n:]; e.filled == len(e.prefix) {
			e.filled, e.left = 0, int64(binary.BigEndian.Uint32(e.prefix[1:]))
		}
	}
	return e.text.feed(chunk, last || e.left == 0), nil
}

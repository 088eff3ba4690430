package gate

import (
	"errors"
	"io"

	"github.com/sendling/sendling/internal/clienthello"
	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
)

// maxHello bounds what is held back. Post-quantum hellos take under 2 KiB.
const maxHello = 64 << 10

var errOtherHost = errors.New("the tunnel was cut, since its TLS is not for its destination")

// watchedBody is what a client sends into a tunnel. It holds back a ClientHello until the name
// in it is known. The other direction does not wait for it, so a server may speak first.
type watchedBody struct {
	message.Body
	to  destination.Destination
	cut func(*refusal)

	judged bool
	// held has been read from Body, and offset is how much of it the parser has had.
	held   []byte
	offset int
	// err is how Body ended while it was held back, or errOtherHost.
	err error
}

func (b *watchedBody) Next() ([]byte, error) {
	if b.judged {
		if b.err != nil {
			return nil, b.err
		}
		return b.Body.Next()
	}
	b.judged = true
	if b.startsWithTLS() {
		b.judgeHello()
	}
	held := b.held
	b.held = nil
	return held, b.err
}

func (b *watchedBody) Ready() bool { return b.judged && (b.err != nil || b.Body.Ready()) }

// startsWithTLS takes any type of record, since servers skip some before a hello. It waits for
// a second byte only after a control character that no text protocol starts with.
func (b *watchedBody) startsWithTLS() bool {
	const firstRecordType, lastRecordType, maxMajorVersion = 20, 23, 0x0f
	return b.hold(1) && firstRecordType <= b.held[0] && b.held[0] <= lastRecordType && b.hold(2) && b.held[1] <= maxMajorVersion
}

func (b *watchedBody) judgeHello() {
	switch hello := clienthello.Read(b); {
	case hello == nil && b.err != nil:
		// The client left before it had named anyone.
		b.held = nil
	case hello == nil:
		b.refuse("TLS without a ClientHello that can be read")
	case hello.ServerName != "" && !b.to.HasServerName(hello.ServerName):
		b.refuse("TLS for " + quote(hello.ServerName))
	}
}

func (b *watchedBody) refuse(content string) {
	b.held, b.err = nil, errOtherHost
	b.cut(mismatch(audit.ServerNameMismatch, &visit{to: b.to}, "holds "+content))
}

// hold reports whether n bytes could be had.
func (b *watchedBody) hold(n int) bool {
	for len(b.held) < n && b.err == nil {
		var chunk []byte
		chunk, b.err = b.Body.Next()
		b.held = append(b.held, chunk...)
	}
	return len(b.held) >= n
}

// Read feeds the parser.
func (b *watchedBody) Read(p []byte) (int, error) {
	if b.offset >= maxHello || !b.hold(b.offset+1) {
		return 0, io.ErrUnexpectedEOF
	}
	n := copy(p, b.held[b.offset:])
	b.offset += n
	return n, nil
}

package bodyedit

import (
	"encoding/binary"

	"github.com/sendling/sendling/internal/message"
)

// GRPCFrameHead is the size of what begins a frame: a byte of flags, and four of length.
const GRPCFrameHead = 5

// GRPCFrames follows a stream of frames without holding any.
type GRPCFrames struct {
	head    []byte
	payload int64
}

// Count returns how many frames begin in chunk.
func (c *GRPCFrames) Count(chunk []byte) (frames uint64) {
	for len(chunk) > 0 {
		if skipped := min(c.payload, int64(len(chunk))); skipped > 0 {
			c.payload, chunk = c.payload-skipped, chunk[skipped:]
			continue
		}
		if c.head, chunk = append(c.head, chunk[0]), chunk[1:]; len(c.head) == GRPCFrameHead {
			c.head, c.payload = c.head[:0], int64(binary.BigEndian.Uint32(c.head[1:]))
			frames++
		}
	}
	return frames
}

// WithinFrame reports whether the last chunk left a frame unfinished.
func (c *GRPCFrames) WithinFrame() bool { return c.payload > 0 || len(c.head) > 0 }

// CountGRPCMessages returns body, which may be nil, calling add as its messages pass.
func CountGRPCMessages(body message.Body, add func(messages uint64)) message.Body {
	if body == nil {
		return nil
	}
	var frames GRPCFrames
	return Watch(body, func(chunk []byte) {
		if n := frames.Count(chunk); n > 0 {
			add(n)
		}
	})
}

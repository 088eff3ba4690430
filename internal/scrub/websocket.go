package scrub

import (
	"encoding/binary"
	"errors"
	"math"
)

// The parts of a frame's first two bytes (RFC 6455, 5.2).
const (
	finalBit     = 0x80
	reservedBits = 0x70
	controlBit   = 0x08
	opcodeBits   = 0x0f
	maskedBit    = 0x80

	maxShortLength = 125
	length16       = 126
	length64       = 127
)

var errFrame = errors.New("a WebSocket frame in it is compressed, masked or malformed")

// webSocket scrubs the payloads of a server's frames. A message in one frame keeps that frame.
// One in several is cut into frames anew, since a frame's length must be sent before it is
// known how much of its end will be held back.
type webSocket struct {
	payload stream
	// head is the current frame's header, as far as it has come.
	head []byte
	// left is what is still to come of its payload, once head is whole.
	left uint64
	// control gathers a control frame's payload.
	control []byte

	fragmented bool
	// opcode is that of the next fragment to be sent.
	opcode byte
	out    []byte
}

func (w *webSocket) scrub(chunk []byte, _ bool) ([]byte, error) {
	w.out = w.out[:0]
	for len(chunk) > 0 {
		if !w.hasHead() {
			if w.head, chunk = append(w.head, chunk[0]), chunk[1:]; !w.hasHead() {
				continue
			}
			if !w.startFrame() {
				return w.out, errFrame
			}
		}
		n := min(w.left, uint64(len(chunk)))
		w.left -= n
		w.take(chunk[:n])
		if chunk = chunk[n:]; w.left == 0 {
			w.head = w.head[:0]
		}
	}
	return w.out, nil
}

func (w *webSocket) hasHead() bool {
	if len(w.head) < 2 {
		return false
	}
	switch w.head[1] {
	case length16:
		return len(w.head) == 2+2
	case length64:
		return len(w.head) == 2+8
	}
	return true
}

// startFrame reports whether the frame can be read.
func (w *webSocket) startFrame() bool {
	switch w.left = uint64(w.head[1]); w.left {
	case length16:
		w.left = uint64(binary.BigEndian.Uint16(w.head[2:]))
	case length64:
		w.left = binary.BigEndian.Uint64(w.head[2:])
	}
	final, opcode := w.head[0]&finalBit != 0, w.head[0]&opcodeBits
	switch {
	case w.head[0]&reservedBits != 0, w.head[1]&maskedBit != 0:
		return false
	case opcode&controlBit != 0:
		return final && w.left <= maxShortLength
	case w.fragmented || opcode == 0:
		return w.fragmented && opcode == 0
	case final:
		w.out = append(w.out, w.head...)
	default:
		w.fragmented, w.opcode = true, opcode
	}
	return true
}

// take passes on a piece of the current frame's payload.
func (w *webSocket) take(piece []byte) {
	ends := w.left == 0 && w.head[0]&finalBit != 0
	switch {
	case w.head[0]&controlBit != 0:
		if w.control = append(w.control, piece...); ends {
			w.appendFrame(w.head[0], w.payload.whole(w.control))
			w.control = w.control[:0]
		}
	case !w.fragmented:
		w.out = append(w.out, w.payload.feed(piece, ends)...)
	case ends:
		w.appendFrame(finalBit|w.opcode, w.payload.feed(piece, true))
		w.fragmented = false
	default:
		if piece = w.payload.feed(piece, false); len(piece) > 0 {
			w.appendFrame(w.opcode, piece)
			w.opcode = 0
		}
	}
}

func (w *webSocket) appendFrame(first byte, payload []byte) {
	switch size := len(payload); {
	case size <= maxShortLength:
		w.out = append(w.out, first, byte(size))
	case size <= math.MaxUint16:
		w.out = binary.BigEndian.AppendUint16(append(w.out, first, length16), uint16(size))
	default:
		w.out = binary.BigEndian.AppendUint64(append(w.out, first, length64), uint64(size))
	}
	w.out = append(w.out, payload...)
}

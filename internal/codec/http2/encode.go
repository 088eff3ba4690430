package http2

import (
	"encoding/binary"
	"strconv"
	"strings"

	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// The starts of literals that are not indexed, by how they give their name (RFC 7541, 6.2.2 and 6.2.3).
const (
	secretNewName        = "\x10"
	secretPath           = "\x14"
	literalNewName       = "\x00"
	literalPath          = "\x04"
	literalContentLength = "\x0f\x0d"
)

// rememberedFields is how many indexes an encoder keeps at hand.
const rememberedFields = 16

// indexedField is a field that is in the HPACK table, and the one byte that stands for it.
type indexedField struct {
	name, value string
	code        byte
}

// textCopies copies each text once. A field's own strings may be slices of a block that many heads
// share, which an idle connection would keep alive for each entry of its table.
type textCopies struct {
	copies map[string]string
	size   int
}

func (t *textCopies) of(text string) string {
	const maxSize, entryOverhead = 8 << 10, 32
	if copied, ok := t.copies[text]; ok {
		return copied
	}
	size := len(text) + entryOverhead
	switch {
	case size > maxSize/4:
		return text // It is a fair part of whatever it keeps alive.
	case t.copies == nil:
		t.copies = make(map[string]string)
	case t.size+size > maxSize:
		clear(t.copies)
		t.size = 0
	}
	text = strings.Clone(text)
	t.copies[text], t.size = text, t.size+size
	return text
}

// blockEncoder builds one header block at a time. A block's first field must go through
// indexed, since that is where the HPACK encoder announces a new table size.
type blockEncoder struct {
	hpack *hpack.Encoder
	block []byte
	// known spares the HPACK encoder's searches for what every message repeats. It is emptied
	// whenever the table may have changed.
	known []indexedField
	// texts has the strings that the table and known are given.
	texts textCopies
	// The last status is kept as text, since formatting one allocates.
	lastStatus int
	statusText string
}

func (e *blockEncoder) init(tableSize uint32) {
	e.hpack = hpack.NewEncoder(e)
	e.hpack.SetMaxDynamicTableSizeLimit(tableSize)
}

// Write takes a field from the HPACK encoder. It cannot fail.
func (e *blockEncoder) Write(field []byte) (int, error) {
	e.block = append(e.block, field...)
	return len(field), nil
}

// take returns the block, which is valid until the next one is begun.
func (e *blockEncoder) take() []byte {
	block := e.block
	if e.block = block[:0]; cap(block) > maxFrameSize {
		e.block = nil
	}
	return block
}

func (e *blockEncoder) indexed(name, value string) {
	for i := range e.known {
		if f := &e.known[i]; f.name == name && f.value == value {
			e.block = append(e.block, f.code)
			return
		}
	}
	start := len(e.block)
	name, value = e.texts.of(name), e.texts.of(value)
	_ = e.hpack.WriteField(hpack.HeaderField{Name: name, Value: value})
	const isIndex = 0x80
	switch code := e.block[start]; {
	case code&isIndex == 0:
		e.forget()
	case len(e.block) == start+1 && len(e.known) < rememberedFields:
		e.known = append(e.known, indexedField{name, value, code})
	}
}

func (e *blockEncoder) forget() {
	clear(e.known)
	e.known = e.known[:0]
}

// limitTable applies the peer's setting.
func (e *blockEncoder) limitTable(size uint32) {
	e.hpack.SetMaxDynamicTableSize(size)
	e.forget()
}

func (e *blockEncoder) status(status int) {
	if status != e.lastStatus {
		e.lastStatus, e.statusText = status, strconv.Itoa(status)
	}
	e.indexed(":status", e.statusText)
}

func (e *blockEncoder) path(path string, secret bool) {
	start := literalPath
	if secret {
		start = secretPath
	}
	e.block = appendString(append(e.block, start...), path)
}

func (e *blockEncoder) contentLength(length int64) {
	if length < 0 {
		return
	}
	e.block = append(e.block, literalContentLength+"\x00"...)
	start := len(e.block)
	e.block = strconv.AppendInt(e.block, length, 10)
	e.block[start-1] = byte(len(e.block) - start)
}

func (e *blockEncoder) header(h *message.Header) {
	for _, f := range h.Fields() {
		switch {
		case !section.IsWritten(f):
		case f.Secrecy != message.Plain && len(e.block) > 0:
			// Huffman coding would cost more than all the rest of a request with a long token.
			e.block = appendString(appendString(append(e.block, secretNewName...), f.Name), f.Value)
		case f.Secrecy != message.Plain:
			_ = e.hpack.WriteField(hpack.HeaderField{Name: f.Name, Value: f.Value, Sensitive: true})
		case rarelyRepeats(f.Name) && len(e.block) > 0:
			// The HPACK encoder would either index it or forbid every later hop to.
			e.block = appendString(appendString(append(e.block, literalNewName...), f.Name), f.Value)
		default:
			e.indexed(f.Name, f.Value)
		}
	}
}

// rarelyRepeats reports whether a field's values would only push useful ones out of the table.
func rarelyRepeats(name string) bool {
	switch name {
	case "x-request-id", "traceparent", "b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid",
		"x-amzn-trace-id", "x-cloud-trace-context", "grpc-timeout", "grpc-trace-bin",
		"x-envoy-original-path", "sec-websocket-key", "sec-websocket-accept", "content-range":
		return true
	}
	return false
}

// appendString appends an HPACK string without Huffman coding.
func appendString(block []byte, s string) []byte {
	const prefixMax = 127
	if len(s) < prefixMax {
		block = append(block, byte(len(s)))
	} else {
		block = binary.AppendUvarint(append(block, prefixMax), uint64(len(s)-prefixMax))
	}
	return append(block, s...)
}

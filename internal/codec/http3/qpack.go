package http3

import (
	"strconv"

	"github.com/quic-go/qpack"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// The first bits of a field line say how it is represented (RFC 9204, section 4.5). The
// library neither reports nor sets the bit that forbids every later hop to index a literal.
const (
	lineIndexed     = 0x80
	lineNameIndexed = 0x40

	neverIndexedWithIndexedName = 0x20
	neverIndexedWithLiteralName = 0x10
)

// neverIndexedBit returns the bit for a line that starts with first, or 0 for one from the static table.
func neverIndexedBit(first byte) byte {
	switch {
	case first&lineIndexed != 0:
		return 0
	case first&lineNameIndexed != 0:
		return neverIndexedWithIndexedName
	}
	return neverIndexedWithLiteralName
}

// fieldEncoder builds one field section. It has no dynamic table, so no value outlives its message.
type fieldEncoder struct {
	qpack *qpack.Encoder
	block []byte
}

func newFieldEncoder() *fieldEncoder {
	e := &fieldEncoder{block: make([]byte, 0, 512)}
	e.qpack = qpack.NewEncoder(e)
	return e
}

// Write takes a line from the QPACK encoder. It cannot fail.
func (e *fieldEncoder) Write(line []byte) (int, error) {
	e.block = append(e.block, line...)
	return len(line), nil
}

func (e *fieldEncoder) plain(name, value string) { e.field(name, value, false) }

func (e *fieldEncoder) field(name, value string, neverIndexed bool) {
	// The first line comes with the section's prefix.
	const prefixSize = 2
	start := max(len(e.block), prefixSize)
	_ = e.qpack.WriteField(qpack.HeaderField{Name: name, Value: value})
	if neverIndexed {
		e.block[start] |= neverIndexedBit(e.block[start])
	}
}

// header takes nil too.
func (e *fieldEncoder) header(h *message.Header) {
	if h == nil {
		return
	}
	for _, f := range h.Fields() {
		if section.IsWritten(f) {
			e.field(f.Name, f.Value, f.Secrecy != message.Plain)
		}
	}
}

func (e *fieldEncoder) contentLength(length int64) {
	if length >= 0 {
		e.plain("content-length", strconv.FormatInt(length, 10))
	}
}

// decodeFields gives into the fields of block, up to the first that it refuses.
func decodeFields(block []byte, into *section.Section) error {
	_, lines := section.CutInteger(block, 8)
	if len(lines) == 0 || block[0] != 0 {
		return errUndecodable
	}
	_, lines = section.CutInteger(lines, 7)
	for next := qpack.NewDecoder().Decode(block); len(lines) > 0; lines = skipLine(lines) {
		field, err := next()
		if err != nil {
			return errUndecodable
		}
		if !into.Add(field.Name, field.Value, lines[0]&neverIndexedBit(lines[0]) != 0) {
			break
		}
	}
	into.End()
	return nil
}

// skipLine passes over a line that the decoder has accepted.
func skipLine(lines []byte) []byte {
	switch {
	case lines[0]&lineIndexed != 0:
		_, lines = section.CutInteger(lines, 6)
		return lines
	case lines[0]&lineNameIndexed != 0:
		_, lines = section.CutInteger(lines, 4)
	default:
		lines = section.SkipString(lines, 3)
	}
	return section.SkipString(lines, 7)
}

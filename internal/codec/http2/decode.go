package http2

import (
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
)

// headerBlock decodes one block after another. It belongs to the reader.
type headerBlock struct {
	section.Section
	decoder *hpack.Decoder
	// latest is the field that the decoder gave last.
	latest   hpack.HeaderField
	repeated repeatedField
	blockState
}

// blockState is what starts afresh with each block.
type blockState struct {
	id        uint32
	endStream bool
	// incomplete is set from the start of HEADERS to the end of the last CONTINUATION.
	incomplete bool
	// firstPause is when we first had to wait for the rest.
	firstPause time.Time
	encoded    []byte
	frames     int
}

func (b *headerBlock) init(opts *codec.Options, maxBytes int) {
	b.Rules = section.Rules{MaxCount: opts.MaxHeaderCount, MaxBytes: maxBytes, ASCIIValues: opts.HTTP2.ASCIIValues}
	b.decoder = hpack.NewDecoder(defaultTableSize, b.addField)
	b.decoder.SetAllowedMaxDynamicTableSize(max(opts.HTTP2.HPACKTableSize, defaultTableSize))
}

// limitTable applies a size below the default, once the peer has acknowledged it.
func (b *headerBlock) limitTable(size uint32) {
	if size < defaultTableSize {
		b.decoder.SetAllowedMaxDynamicTableSize(size)
		b.decoder.SetMaxDynamicTableSize(size)
	}
}

func (b *headerBlock) begin(id uint32, endStream bool) {
	b.Begin()
	b.blockState = blockState{id: id, endStream: endStream, incomplete: true}
	b.decoder.SetEmitEnabled(true)
}

// add takes a fragment, and with the last one decodes the block. A block well over the
// limit is still decoded, to keep the table in step, but one without end is a flood.
func (b *headerBlock) add(fragment []byte, last bool) error {
	const tolerance, spareFrames, honestFrameSize = 256 << 10, 32, 4 << 10
	maxEncoded := 2*b.MaxBytes + tolerance
	if b.frames++; b.frames > spareFrames+maxEncoded/honestFrameSize || len(b.encoded)+len(fragment) > maxEncoded {
		return floodError("CONTINUATION frames")
	}
	if !last {
		b.encoded = append(b.encoded, fragment...)
		return nil
	}
	if len(b.encoded) > 0 {
		fragment = append(b.encoded, fragment...)
	}
	b.incomplete, b.encoded = false, nil
	if b.decode(fragment) != nil {
		return &connError{http2.ErrCodeCompression, "a header block cannot be decoded"}
	}
	b.End()
	return nil
}

func (b *headerBlock) decode(block []byte) error {
	if start, end := findLongLiteral(block); end > start {
		if _, err := b.decoder.Write(block[:start]); err != nil {
			return err
		}
		if err := b.decodeLongLiteral(block[start:end]); err != nil {
			return err
		}
		block = block[end:]
	}
	if _, err := b.decoder.Write(block); err != nil {
		return err
	}
	b.latest = hpack.HeaderField{}
	return b.decoder.Close()
}

func (b *headerBlock) decodeLongLiteral(wire []byte) error {
	if b.decoder.EmitEnabled() && b.repeated.is(wire) {
		b.addField(b.repeated.field)
		return nil
	}
	_, err := b.decoder.Write(wire)
	if err == nil && b.decoder.EmitEnabled() {
		b.repeated.remember(wire, b.latest)
	}
	return err
}

func (b *headerBlock) reject(v violation) {
	b.Refuse(section.Fault(v))
	b.decoder.SetEmitEnabled(false)
}

func (b *headerBlock) addField(f hpack.HeaderField) {
	if b.latest = f; !b.Add(f.Name, f.Value, f.Sensitive) {
		b.decoder.SetEmitEnabled(false)
	}
}

package http2

import (
	"bytes"
	"hash/maphash"

	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec/section"
)

// The sizes, on the wire, of a field that is worth remembering.
const (
	minRepeated = 128
	maxRepeated = 4 << 10
)

// repeatedField is the last long field that the peer kept out of the HPACK table. That is
// usually a token, which comes with every request and costs more to decode than all the rest.
type repeatedField struct {
	wire  []byte
	field hpack.HeaderField
	// The hash is compared first, so that the time taken says nothing of a near miss.
	seed maphash.Seed
	hash uint64
}

func (r *repeatedField) is(wire []byte) bool {
	return len(wire) == len(r.wire) && maphash.Bytes(r.seed, wire) == r.hash && bytes.Equal(wire, r.wire)
}

func (r *repeatedField) remember(wire []byte, field hpack.HeaderField) {
	r.wire, r.field, r.seed = append(r.wire[:0], wire...), field, maphash.MakeSeed()
	r.hash = maphash.Bytes(r.seed, wire)
}

// findLongLiteral returns the place of a block's first long field that neither reads nor changes
// the dynamic table, or an empty one. It leaves the block's first field to the decoder, which
// has a rule for that, and so it does whatever is malformed.
func findLongLiteral(block []byte) (start, end int) {
	const staticEntries = 61
	for rest := block; len(rest) >= minRepeated; {
		start = len(block) - len(rest)
		var name uint64
		kind := rest[0]
		switch {
		case kind&0x80 != 0: // An index
			_, rest = section.CutInteger(rest, 7)
			continue
		case kind&0x40 != 0: // A literal that enters the table
			name, rest = section.CutInteger(rest, 6)
		case kind&0x20 != 0: // A new size for the table
			return 0, 0
		default:
			name, rest = section.CutInteger(rest, 4)
		}
		if name == 0 {
			rest = section.SkipString(rest, 7)
		}
		if rest = section.SkipString(rest, 7); rest == nil {
			break
		}
		end = len(block) - len(rest)
		if size := end - start; kind&0x40 == 0 && name <= staticEntries && start > 0 && size >= minRepeated && size <= maxRepeated {
			return start, end
		}
	}
	return 0, 0
}

package http2

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func encodeBlocks(blocks ...[]hpack.HeaderField) (encoded [][]byte) {
	var wire bytes.Buffer
	encoder := hpack.NewEncoder(&wire)
	for _, block := range blocks {
		for _, field := range block {
			_ = encoder.WriteField(field)
		}
		encoded = append(encoded, bytes.Clone(wire.Bytes()))
		wire.Reset()
	}
	return encoded
}

func withToken(name, token string) []hpack.HeaderField {
	return []hpack.HeaderField{{Name: "accept", Value: "*/*"}, {Name: name, Value: token, Sensitive: true}, {Name: "x-last", Value: token[:3]}}
}

func newTestBlock() *headerBlock {
	b := new(headerBlock)
	b.init(new(codec.DefaultOptions()), 60<<10)
	return b
}

func FuzzRepeatedFieldsDecodeAsTheyWouldAfresh(f *testing.F) {
	a, b := strings.Repeat("abc.", 100), strings.Repeat("abc.", 99)+"abe."
	for _, blocks := range [][][]byte{
		encodeBlocks(withToken("authorization", a), withToken("authorization", a), withToken("authorization", b)),
		encodeBlocks(withToken("x-token", a), withToken("x-other", a), withToken("x-token", a)),
		// The second and third name theirs by the same index, which then means another name.
		encodeBlocks([]hpack.HeaderField{{Name: "x-a", Value: "1"}}, withToken("x-a", a), withToken("x-last", a)),
	} {
		f.Add(blocks[0], blocks[1], blocks[2])
		f.Add(blocks[0], blocks[1], blocks[1][:200])
	}
	f.Fuzz(func(t *testing.T, first, second, third []byte) {
		ours, plain := newTestBlock(), newTestBlock()
		for _, wire := range [][]byte{first, second, third, second} {
			ours.begin(1, true)
			plain.begin(1, true)
			err := ours.decode(wire)
			_, plainErr := plain.decoder.Write(wire)
			if failed := plainErr != nil || plain.decoder.Close() != nil; failed != (err != nil) {
				t.Fatalf("decoding %q gave %v, and without memory %v", wire, err, plainErr)
			} else if failed {
				return
			}
			var got, want message.Header
			ours.CopyFields(&got)
			plain.CopyFields(&want)
			if !slices.Equal(got.Fields(), want.Fields()) {
				t.Fatalf("%q is %v, want %v", wire, got.Fields(), want.Fields())
			}
		}
	})
}

func TestARepeatedTokenIsDecodedOnce(t *testing.T) {
	fields := withToken("authorization", strings.Repeat("abc.", 100))
	wire, b := encodeBlocks(fields, fields), newTestBlock()
	decode := func(wire []byte) {
		b.begin(1, true)
		if err := b.decode(wire); err != nil {
			t.Fatal(err)
		}
	}
	decode(wire[0])
	equal(t, "allocations", testing.AllocsPerRun(10, func() { decode(wire[1]) }), 0)
}

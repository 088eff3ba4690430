package http2

import (
	"bytes"
	"crypto/rand"
	"io"
	"testing"
)

func TestInputHoldsLargeBufferOnlyWhileBusy(t *testing.T) {
	var arrived bytes.Buffer
	in := &input{source: &arrived}
	for _, step := range []struct {
		sizes []int
		large bool
	}{
		{[]int{9, 100}, false},
		{[]int{9, maxFrameSize, 9, maxFrameSize, 9, maxFrameSize}, true},
		{[]int{9, 4}, true},
		{[]int{9, 100}, false},
		{[]int{smallInput - 1, 9, 100}, true},
	} {
		var frames [][]byte
		for _, size := range step.sizes {
			frame := make([]byte, size)
			_, _ = rand.Read(frame)
			frames = append(frames, frame)
			arrived.Write(frame)
		}
		for _, frame := range frames {
			if got, err := in.take(len(frame)); err != nil || !bytes.Equal(got, frame) {
				t.Fatalf("within %v: take(%d) gave other bytes, or failed: %v", step.sizes, len(frame), err)
			}
		}
		equal(t, "large", cap(in.buf.B) > smallInput, step.large)
	}
	arrived.WriteString("abc")
	_, err := io.ReadFull(in, make([]byte, frameHeaderSize))
	wantErr(t, err, io.ErrUnexpectedEOF)
}

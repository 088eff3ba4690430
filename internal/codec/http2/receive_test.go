package http2

import (
	"runtime"
	"testing"
	"weak"

	"github.com/sendling/sendling/internal/message"
)

func TestAStreamKeepsNoChunkThatItHasPassedOn(t *testing.T) {
	var s stream
	s.init(new(conn), nil)
	s.keep(make([]byte, 1))
	s.keep(make([]byte, maxFrameSize))
	first := weak.Make(s.chunks[0])
	s.chunks[0] = nil
	runtime.GC()
	equal(t, "chunk collected", first.Value() == nil, true)
	equal(t, "chunks", len(s.chunks), 2)
}

func TestAFirstChunkHasRoomOnlyForWhatMayCome(t *testing.T) {
	for toReceive, want := range map[int64]int{0: maxFrameSize, 100: 2 * maxFrameSize, 1 << 62: backlogChunk, message.UnknownLength: backlogChunk} {
		var s stream
		s.init(new(conn), nil)
		s.toReceive = toReceive
		s.keep(make([]byte, maxFrameSize))
		// A pooled buffer may have grown, but not to the next size.
		if room := cap(s.chunks[0].B); room < want || room >= 2*want {
			t.Errorf("with %d bytes to come, the chunk has room for %d, want %d", toReceive, room, want)
		}
	}
}

// Package buffer lends byte buffers, so that idle connections need hold none.
package buffer

import (
	"math/bits"
	"sync"
)

// Buffers come in powers of two between these sizes. Larger ones are not pooled.
const (
	minSizeLog = 10
	maxSizeLog = 20
)

// Buffer is a lent slice. Its holder may reslice B, and may grow it with append.
type Buffer struct {
	B []byte
}

var pools [maxSizeLog - minSizeLog + 1]sync.Pool

// Get returns an empty buffer with room for at least size bytes.
func Get(size int) *Buffer {
	sizeLog := max(bits.Len(uint(max(size, 1)-1)), minSizeLog)
	if sizeLog > maxSizeLog {
		return &Buffer{B: make([]byte, 0, size)}
	}
	if b, ok := pools[sizeLog-minSizeLog].Get().(*Buffer); ok {
		return b
	}
	return &Buffer{B: make([]byte, 0, 1<<sizeLog)}
}

// Release returns the buffer. Nothing may refer to its bytes afterwards.
func (b *Buffer) Release() {
	poison(b.B[:cap(b.B)])
	b.B = b.B[:0]
	if sizeLog := bits.Len(uint(cap(b.B))) - 1; sizeLog >= minSizeLog && sizeLog <= maxSizeLog {
		pools[sizeLog-minSizeLog].Put(b)
	}
}

package buffer

import (
	"strings"
	"sync"
)

// textBlock is the most memory that a string from [String] keeps alive beyond its own.
const textBlock = 4 << 10

var textBlocks = sync.Pool{New: func() any { return new(strings.Builder) }}

// String is string(text), except that short strings share an allocation. They are ordinary
// strings, which never change. Whoever keeps one for long should clone it.
func String(text []byte) string {
	if len(text) > textBlock/4 {
		return string(text)
	}
	block := textBlocks.Get().(*strings.Builder)
	if block.Cap()-block.Len() < len(text) {
		block.Reset()
		block.Grow(textBlock)
	}
	start := block.Len()
	block.Write(text)
	copied := block.String()[start:]
	textBlocks.Put(block)
	return copied
}

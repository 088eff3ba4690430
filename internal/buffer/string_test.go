package buffer

import (
	"bytes"
	"sync"
	"testing"
)

func TestStringsKeepTheirTextWhileOthersAreMade(t *testing.T) {
	var makers sync.WaitGroup
	for maker := range 4 {
		makers.Go(func() {
			text := func(size int) []byte { return bytes.Repeat([]byte{byte(maker), byte(size)}, size) }
			var made []string
			for size := range textBlock / 4 {
				source := text(size)
				made = append(made, String(source))
				clear(source)
			}
			for size, got := range made {
				if got != string(text(size)) {
					t.Errorf("the string of %d bytes changed", 2*size)
				}
			}
		})
	}
	makers.Wait()
}

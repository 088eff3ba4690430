//go:build race

package buffer

// poison overwrites released bytes, so that a use after Release shows in tests.
func poison(released []byte) {
	if len(released) == 0 {
		return
	}
	released[0] = 0xDB
	for done := 1; done < len(released); done *= 2 {
		copy(released[done:], released[:done])
	}
}

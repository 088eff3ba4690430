package relay

import "testing"

func TestBufferFollowsTheFlow(t *testing.T) {
	size := minBuffer
	for range 10 {
		size = nextSize(size, size)
	}
	if size != maxBuffer {
		t.Errorf("size after full reads = %d, want %d", size, maxBuffer)
	}
	if size = nextSize(nextSize(size, 10), 10); size != minBuffer {
		t.Errorf("size after short reads = %d, want %d", size, minBuffer)
	}
}

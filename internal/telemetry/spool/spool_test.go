package spool

import (
	"io"
	"testing"
	"testing/synctest"
)

func TestAStuckReaderCostsTheLesserLinesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, pipe := io.Pipe()
		lost := 0
		const capacity = 1 << 10
		w := New(pipe, capacity, func(error) { lost++ })
		_, _ = io.WriteString(w, "stuck")
		synctest.Wait()
		quarter := make([]byte, capacity/4)
		for _, to := range []io.Writer{w.Lesser(), w} {
			for i := range 3 {
				if _, err := to.Write(quarter); (err == nil) != (i < 2) {
					t.Errorf("write %d gave %v", i, err)
				}
			}
		}
		go func() {
			w.Close()
			_ = pipe.Close()
		}()
		if n, _ := io.Copy(io.Discard, reader); int(n) != len("stuck")+capacity || lost != 2 {
			t.Errorf("%d bytes came, and %d lines were lost", n, lost)
		}
	})
}

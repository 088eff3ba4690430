package proxytest

import (
	"io"
	"testing"
)

func TestTheLogOutlivesItsTest(t *testing.T) {
	var log *testLog
	t.Run("ended", func(t *testing.T) { log = newTestLog(t) })
	if log.output != io.Discard {
		t.Error("the log still writes to a test that has ended")
	}
}

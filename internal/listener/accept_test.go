package listener

import (
	"log/slog"
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// starvedSocket fails to accept so many times, and is then closed.
type starvedSocket struct {
	net.Listener
	failures int
}

func (s *starvedSocket) Accept() (net.Conn, error) {
	if s.failures == 0 {
		return nil, net.ErrClosed
	}
	s.failures--
	return nil, syscall.EMFILE
}

func TestAStarvedSocketNeitherSpinsNorFloodsTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const failures = 500
		var log strings.Builder
		b, start := &boundSocket{socket: &starvedSocket{failures: failures}, open: t.Context()}, time.Now()
		b.acceptLoop(&settings{log: slog.New(slog.NewTextHandler(&log, nil))})

		lasted := time.Since(start)
		if pause := lasted / failures; pause < time.Second/4 || pause > time.Second {
			t.Errorf("the mean pause is %v, want about half a second", pause)
		}
		if got, most := strings.Count(log.String(), "cannot accept"), 1+int(lasted/time.Minute); got == 0 || got > most {
			t.Errorf("%d warnings in %v, want one a minute", got, lasted)
		}
	})
}

package httpinspector

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestWhatTheFirstBytesShow(t *testing.T) {
	filter := build(extension.Context{Services: &extension.Services{RootStats: new(stats.Store).Root()}}, nil)
	waits := os.ErrDeadlineExceeded
	for _, tt := range []struct {
		sent, want string
		err        error
	}{
		{"GET / HTTP/1.1\r\n", http11, nil},
		{"M-SEARCH * HTTP/1.0\n", http10, nil},
		{"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", http2, nil},
		{"PRI * HTTP/2.0\r\n\r\nX", notHTTP, nil},
		{"GET / HTTP/2", notHTTP, nil},
		{"GET / HTTP/1.1x", notHTTP, nil},
		{"SSH-2.0-OpenSSH_9.2\r", notHTTP, nil},
		{"EHLO example.test\r", notHTTP, nil},
		{"\x00", notHTTP, nil},
		{" ", notHTTP, nil},
		{"GET / HTTP/1.1\r", notHTTP, waits},
		{"PRI * HTTP/2.0\r\n", notHTTP, waits},
		{"GET /" + strings.Repeat("a", maxRequestLine), notHTTP, errTooLong},
	} {
		sent := []byte(tt.sent)
		a := &message.Arrival{Transport: message.TransportRaw, Peek: func(n int) ([]byte, error) {
			if n > len(sent) {
				return sent, waits
			}
			return sent[:n], nil
		}}
		if err := filter.Inspect(a); !errors.Is(err, tt.err) || strings.Join(a.Protocols, ",") != tt.want {
			t.Errorf("%.30q: %q, %v, want %q, %v", tt.sent, a.Protocols, err, tt.want, tt.err)
		}
	}
}

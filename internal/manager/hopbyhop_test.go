package manager

import (
	"slices"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

func TestTheHopByHopShortcutChangesNothing(t *testing.T) {
	var choices []message.Field
	for name, values := range map[string][]string{
		"connection": {"keep-alive", "Keep-Alive", "keep-alive, x-a", "close", "upgrade", "x-forwarded-for", ""},
		"keep-alive": {"keep-alive"}, "proxy-connection": {"keep-alive"}, "transfer-encoding": {"chunked"},
		"upgrade": {"websocket"}, "te": {"trailers", "gzip"}, "x-a": {"keep-alive"}, "x-forwarded-for": {"192.0.2.1"},
	} {
		for _, value := range values {
			choices = append(choices, message.Field{Name: name, Value: value})
		}
	}
	var try func(fields []message.Field)
	try = func(fields []message.Field) {
		for _, upgrading := range []bool{false, true} {
			var got, want message.Header
			got.AddFields(fields)
			want.AddFields(fields)
			gotOK, wantOK := dropHopByHop(&got, upgrading), dropNamedFields(&want, upgrading)
			if gotOK != wantOK || !slices.Equal(got.Fields(), want.Fields()) {
				t.Fatalf("%v, upgrading %t: got %v, %t; want %v, %t", fields, upgrading, got.Fields(), gotOK, want.Fields(), wantOK)
			}
		}
		if len(fields) < 3 {
			for _, next := range choices {
				try(append(fields, next))
			}
		}
	}
	try(nil)
}

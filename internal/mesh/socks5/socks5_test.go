package socks5

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestAccept(t *testing.T) {
	const hello, welcome, noAddress = "\x05\x02\x02\x00", "\x05\x00", "\x00\x01\x00\x00\x00\x00\x00\x00"
	for name, c := range map[string]struct{ sent, outcome, answer, unread string }{
		"IPv4 and early data": {hello + "\x05\x01\x00\x01\x0a\x00\x00\x01\x00\x50data", "10.0.0.1 80 <nil>", welcome, "data"},
		"IPv6":                {hello + "\x05\x01\x00\x04" + strings.Repeat("\x00", 15) + "\x01\x01\xbb", "::1 443 <nil>", welcome, ""},
		"name":                {hello + "\x05\x01\x00\x03\x03api\x00\x50", "api 80 <nil>", welcome, ""},
		"SOCKS4":              {"\x04", "does not speak SOCKS5", "", ""},
		"password only":       {"\x05\x01\x02", "insists on authentication", "\x05\xff", ""},
		"BIND":                {hello + "\x05\x02\x00\x01\x0a\x00\x00\x01\x00\x50", "command 2 is not supported", welcome + "\x05\x07" + noAddress, ""},
		"address type":        {hello + "\x05\x01\x00\x09", "no address type 9", welcome + "\x05\x08" + noAddress, ""},
		"nothing":             {"", "cut short", "", ""},
		"half a name":         {hello + "\x05\x01\x00\x03\x09api", "cut short", welcome, ""},
	} {
		in, out := strings.NewReader(c.sent), new(strings.Builder)
		host, port, err := Accept(struct {
			io.Reader
			io.Writer
		}{in, out})
		outcome, unread := fmt.Sprintln(host, port, err), c.sent[len(c.sent)-in.Len():]
		if !strings.Contains(outcome, c.outcome) || out.String() != c.answer || unread != c.unread {
			t.Errorf("%s: got %q, answered %q, and left %q", name, outcome, out, unread)
		}
	}
}

package proxyproto

import (
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

// atOnce gives all that there is, as when a header and what follows it share a packet.
func atOnce(data string) Peek {
	return func(n int) ([]byte, error) {
		if n > len(data) {
			return []byte(data), io.EOF
		}
		return []byte(data), nil
	}
}

func FuzzRead(f *testing.F) {
	for _, h := range []Header{{}, ends("192.0.2.1:1", "192.0.2.2:2"), ends("[2001:db8::1]:1", "[::1]:65535"), ends("192.0.2.1:1", "[::1]:2")} {
		h.TLVs = []message.ProxyTLV{{Type: 5, Value: "id"}, {Type: 4}}
		binary, _ := h.V2()
		f.Add(true, string(binary[len(SignatureV2):])+"rest")
		f.Add(false, string(h.V1()[len(SignatureV1):])+"rest\r\n")
	}
	f.Fuzz(func(t *testing.T, isBinary bool, afterSignature string) {
		data, reader := SignatureV1+afterSignature, ReadV1
		if isBinary {
			data, reader = SignatureV2+afterSignature, ReadV2
		}
		h, size, err := reader(trickle(data))
		if other, otherSize, otherErr := reader(atOnce(data)); !reflect.DeepEqual(other, h) || otherSize != size || !reflect.DeepEqual(otherErr, err) {
			t.Fatalf("trickled it is %v, %d, %v, and at once %v, %d, %v", h, size, err, other, otherSize, otherErr)
		}
		if err != nil {
			if !errors.Is(err, ErrMalformed) && !errors.Is(err, io.EOF) {
				t.Fatalf("%v is neither the header's fault nor its end", err)
			}
			return
		}

		if alone, _, err := reader(atOnce(data[:size])); err != nil || !reflect.DeepEqual(alone, h) {
			t.Errorf("%v is %v, %v without what follows it", h, alone, err)
		}
		if _, _, err := reader(atOnce(data[:size-1])); !errors.Is(err, io.EOF) {
			t.Errorf("without its last byte, %v gives %v", h, err)
		}
		if !isBinary && strings.Index(data, "\r\n") != size-2 {
			t.Errorf("%d bytes are not the first line", size)
		}

		encoded, whole := h.V2()
		if again, _, err := read(string(encoded)); err != nil || whole && !reflect.DeepEqual(again, h) {
			t.Errorf("through version 2, %v comes back as %v, %v", h, again, err)
		}
		if again, _, err := read(string(h.V1())); err != nil || again.Source != h.Source || again.Destination != h.Destination {
			t.Errorf("through version 1, %v comes back as %v, %v", h, again, err)
		}
	})
}

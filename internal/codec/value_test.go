package codec

import (
	"bytes"
	"testing"

	"golang.org/x/net/http/httpguts"
)

func TestEveryByteIsJudgedAtEveryPlaceAsNetHTTPDoes(t *testing.T) {
	for _, filler := range []byte{'a', ' ', '\t', '~', 0x80, 0xff} {
		for place := range 19 {
			for c := range 256 {
				value := bytes.Repeat([]byte{filler}, 19)
				value[place] = byte(c)
				if got, want := IsFieldValue(string(value)), httpguts.ValidHeaderFieldValue(string(value)); got != want {
					t.Fatalf("IsFieldValue(%q) = %v", value, got)
				}
			}
		}
	}
}

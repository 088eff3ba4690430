package proxyproto

import (
	"errors"
	"io"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

// trickle gives no more than is asked for.
func trickle(data string) Peek {
	return func(n int) ([]byte, error) {
		if n > len(data) {
			return []byte(data), io.EOF
		}
		return []byte(data[:n]), nil
	}
}

func read(data string) (Header, int, error) {
	if strings.HasPrefix(data, SignatureV2) {
		return ReadV2(trickle(data))
	}
	return ReadV1(trickle(data))
}

func ends(source, destination string) Header {
	return Header{Source: netip.MustParseAddrPort(source), Destination: netip.MustParseAddrPort(destination)}
}

func TestWhatIsWrittenIsRead(t *testing.T) {
	for _, want := range []Header{{}, ends("192.0.2.1:1", "192.0.2.2:65535"), ends("[2001:db8::1]:1", "[::1]:2"), ends("192.0.2.1:1", "[::1]:2")} {
		binary, _ := want.V2()
		for _, encoded := range []string{string(want.V1()), string(binary)} {
			if got, size, err := read(encoded + "rest"); err != nil || size != len(encoded) || !reflect.DeepEqual(got, want) {
				t.Errorf("%q reads as %v, %d, %v; want %v", encoded, got, size, err, want)
			}
			for cut := len(SignatureV2); cut < len(encoded); cut++ {
				if _, _, err := read(encoded[:cut]); !errors.Is(err, io.EOF) {
					t.Errorf("%q gives %v, and does not wait for the rest", encoded[:cut], err)
				}
			}
		}
	}
}

func TestMalformedHeaders(t *testing.T) {
	const addresses = "\xc0\x00\x02\x01\xc0\x00\x02\x02\x00\x01\x00\x02"
	for _, data := range []string{
		"PROXY \r\n",
		"PROXY UDP4 192.0.2.1 192.0.2.2 1 2\r\n",
		"PROXY TCP4 192.0.2.1 192.0.2.2 1\r\n",
		"PROXY TCP4 192.0.2.1  192.0.2.2 1 2\r\n",
		"PROXY TCP4 192.0.2.1 192.0.2.2 1 65536\r\n",
		"PROXY TCP4 192.0.2.1 ::1 1 2\r\n",
		"PROXY TCP6 fe80::1%eth0 ::1 1 2\r\n",
		"PROXY TCP4 224.0.0.1 192.0.2.2 1 2\r\n",
		"PROXY TCP4 192.0.2.1 0.0.0.0 1 2\r\n",
		"PROXY UNKNOWN " + strings.Repeat("a", 100) + "\r\n",
		SignatureV2 + "\x31\x11\x00\x0c" + addresses,
		SignatureV2 + "\x22\x11\x00\x0c" + addresses,
		SignatureV2 + "\x21\x31\x00\x0c" + addresses,
		SignatureV2 + "\x21\x21\x00\x0c" + addresses,
		SignatureV2 + "\x21\x11\x00\x0e" + addresses + "\x01\x00",
		SignatureV2 + "\x21\x11\x00\x10" + addresses + "\x01\x00\x02a",
	} {
		if got, _, err := read(data); !errors.Is(err, ErrMalformed) {
			t.Errorf("%q reads as %v, %v", data, got, err)
		}
	}
}

func TestASignatureIsRuledOutAtItsFirstWrongByte(t *testing.T) {
	if found, err := StartsWith(trickle("PU"), SignatureV1); found || err != nil {
		t.Errorf("StartsWith = %v, %v", found, err)
	}
}

func TestATLVThatDoesNotFitIsLeftOut(t *testing.T) {
	h, large := ends("[::1]:1", "[::1]:2"), strings.Repeat("a", 40_000)
	h.TLVs = []message.ProxyTLV{{Type: 1, Value: large}, {Type: 2, Value: large}, {Type: 4}}
	encoded, whole := h.V2()
	if got, _, err := read(string(encoded)); whole || err != nil || !reflect.DeepEqual(got.TLVs, []message.ProxyTLV{h.TLVs[0], h.TLVs[2]}) {
		t.Errorf("whole = %v, and %d TLVs are read with %v", whole, len(got.TLVs), err)
	}
}

func TestRefusedSenders(t *testing.T) {
	for text, want := range map[string]string{
		`added_tlvs { type: 1 value: "a" }`:  "version 1 cannot carry TLVs",
		`version: V2 added_tlvs { type: 1 }`: "one source for its value",
	} {
		resource := compiletest.NewResource(t)
		CompileSender(resource.Scope(), compiletest.Parse(t, &corev3.ProxyProtocolConfig{}, text))
		compiletest.WantProblem(t, resource, want)
	}
}

package tlsinspector

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"reflect"
	"regexp"
	"slices"
	"testing"

	inspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/tls_inspector/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/message"
)

// sighting is what the inspector made of a connection.
type sighting struct {
	isTLS          bool
	name, ja3, ja4 string
	protocols      []string
}

func sight(t *testing.T, sent []byte) (sighting, error) {
	a, err := inspect(t, &inspectorv3.TlsInspector{EnableJa3Fingerprinting: wrapperspb.Bool(true), EnableJa4Fingerprinting: wrapperspb.Bool(true)}, sent)
	return sighting{a.Transport == message.TransportTLS, a.Conn.ServerName, a.Conn.JA3, a.Conn.JA4, a.Protocols}, err
}

// helloAtServer returns what a server would go on to shake hands with, or nil.
func helloAtServer(sent []byte) (hello *tls.ClientHelloInfo) {
	config := &tls.Config{GetConfigForClient: func(seen *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = seen
		return nil, io.EOF
	}}
	_ = tls.Server(&scripted{in: bytes.NewReader(sent)}, config).Handshake()
	return hello
}

func FuzzInspect(f *testing.F) {
	for _, config := range []*tls.Config{
		{ServerName: "a.test", NextProtos: []string{"h2", "\xff\n"}, CurvePreferences: []tls.CurveID{tls.X25519}},
		{ServerName: "192.0.2.1", MaxVersion: tls.VersionTLS12},
	} {
		conn := &scripted{in: bytes.NewReader(nil)}
		_ = tls.Client(conn, config).Handshake()
		f.Add(conn.out.Bytes(), uint8(0))
		f.Add(inRecordsOf(50, conn.out.Bytes()), uint8(7))
	}
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"), uint8(1))
	fingerprints := regexp.MustCompile(`^[0-9a-f]{32} t\d\d[di]\d{4}[0-9a-zA-Z]{2}(_[0-9a-f]{12}){2}$`)
	f.Fuzz(func(t *testing.T, sent []byte, recordSize uint8) {
		got, err := sight(t, sent)
		if errors.Is(err, errTooLarge) {
			return
		}
		hello := helloAtServer(sent)
		if hello == nil {
			if !reflect.DeepEqual(got, sighting{}) {
				t.Fatalf("found %+v where a server finds no hello", got)
			}
			return
		}
		// Only a handshake record is taken for TLS, though a server also skips warnings before it.
		if sent[0] != handshakeRecord {
			return
		}
		if err != nil || !got.isTLS || got.name != hello.ServerName || !slices.Equal(got.protocols, hello.SupportedProtos) {
			t.Fatalf("found %+v, %v where a server finds %q and %q", got, err, hello.ServerName, hello.SupportedProtos)
		}
		if !fingerprints.MatchString(got.ja3 + " " + got.ja4) {
			t.Errorf("the fingerprints are %q and %q", got.ja3, got.ja4)
		}

		handshake := slices.Clone(sent[:5])
		for rest := sent; len(rest) >= 5; {
			end := min(len(rest), 5+int(rest[3])<<8+int(rest[4]))
			if rest[0] == handshakeRecord {
				handshake = append(handshake, rest[5:end]...)
			}
			rest = rest[end:]
		}
		handshake = handshake[:9+int(handshake[7])<<8+int(handshake[8])]
		if recut, err := sight(t, inRecordsOf(1+int(recordSize), handshake)); !errors.Is(err, errTooLarge) && !reflect.DeepEqual(recut, got) {
			t.Errorf("in other records, %+v is %+v, %v", got, recut, err)
		}
	})
}

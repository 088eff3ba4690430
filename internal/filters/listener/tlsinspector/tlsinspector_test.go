package tlsinspector

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"testing/iotest"

	inspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/tls_inspector/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type scripted struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *scripted) Read(p []byte) (int, error)  { return c.in.Read(p) }
func (c *scripted) Write(p []byte) (int, error) { return c.out.Write(p) }

func clientHello() []byte {
	conn := &scripted{in: bytes.NewReader(nil)}
	_ = tls.Client(conn, &tls.Config{ServerName: "a.test", NextProtos: []string{"h2", "x"}}).Handshake()
	return conn.out.Bytes()
}

func inRecordsOf(size int, hello []byte) (records []byte) {
	for part := range slices.Chunk(hello[5:], size) {
		records = slices.Concat(records, hello[:3], []byte{byte(len(part) >> 8), byte(len(part))}, part)
	}
	return records
}

// inspect sends one byte at a time, and checks that all can still be read and that none was answered.
func inspect(t *testing.T, cfg *inspectorv3.TlsInspector, sent []byte) (*message.Arrival, error) {
	conn := &scripted{in: iotest.OneByteReader(bytes.NewReader(sent))}
	peeker := &socket.Peeker{Conn: conn}
	a := &message.Arrival{Conn: &message.Conn{Conn: conn}, Peek: peeker.Peek, Transport: message.TransportRaw}
	err := build(extension.Context{Services: &extension.Services{RootStats: new(stats.Store).Root()}}, cfg).Inspect(a)
	if rest, _ := io.ReadAll(peeker.Rest()); !bytes.Equal(rest, sent) || conn.out.Len() > 0 {
		t.Errorf("%d of %d bytes are left, and %d were written", len(rest), len(sent), conn.out.Len())
	}
	return a, err
}

func TestAHelloInPieces(t *testing.T) {
	for _, size := range []int{1, 3, 100, 1 << 14} {
		a, err := inspect(t, nil, inRecordsOf(size, clientHello()))
		if err != nil || a.Transport != message.TransportTLS || a.Conn.ServerName != "a.test" || !slices.Equal(a.Protocols, []string{"h2", "x"}) {
			t.Errorf("in records of %d: %s, %q, %q, %v", size, a.Transport, a.Conn.ServerName, a.Protocols, err)
		}
	}
}

func TestWhatIsNoWholeHello(t *testing.T) {
	hello := clientHello()
	limit := func(n int) *inspectorv3.TlsInspector {
		return &inspectorv3.TlsInspector{MaxClientHelloSize: wrapperspb.UInt32(uint32(n))}
	}
	if _, err := inspect(t, limit(len(hello)), hello); err != nil {
		t.Errorf("a hello that just fits: %v", err)
	}
	for name, tt := range map[string]struct {
		cfg  *inspectorv3.TlsInspector
		sent []byte
		want error
	}{
		"too large":  {limit(len(hello) - 1), hello, errTooLarge},
		"cut short":  {nil, hello[:len(hello)-1], io.EOF},
		"plaintext":  {nil, []byte("G"), nil},
		"malformed":  {nil, []byte{22, 3, 1, 0, 5, 1, 0, 0, 1, 0}, nil},
		"not wanted": {&inspectorv3.TlsInspector{CloseConnectionOnClientHelloParsingErrors: true}, []byte("G"), errNotTLS},
	} {
		if a, err := inspect(t, tt.cfg, tt.sent); !errors.Is(err, tt.want) || a.Transport != message.TransportRaw {
			t.Errorf("%s: %s, %v, want %v", name, a.Transport, err, tt.want)
		}
	}
}

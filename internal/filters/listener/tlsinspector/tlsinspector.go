// Package tlsinspector is the listener filter that reads a ClientHello without answering it.
package tlsinspector

import (
	"crypto/tls"
	"errors"

	inspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/tls_inspector/v3"

	"github.com/sendling/sendling/internal/clienthello"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultMaxHello = 16 << 10
	handshakeRecord = 22
)

var (
	errTooLarge = errors.New("the ClientHello is larger than max_client_hello_size")
	errNotTLS   = errors.New("the client sent no valid ClientHello")
)

// Extension registers envoy.filters.listener.tls_inspector.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&inspectorv3.TlsInspector{}, "max_client_hello_size", "close_connection_on_client_hello_parsing_errors",
				"enable_ja3_fingerprinting", "enable_ja4_fingerprinting").
				Harmless("the buffer starts small and grows", "initial_read_buffer_size"),
		},
		ListenerFilter: extension.NewFactory(build),
	}
}

type inspector struct {
	maxHello int
	onlyTLS  bool
	ja3, ja4 bool

	tooLarge       *stats.Counter
	tls, sni, alpn finding
}

// finding counts how often something was there, and how often not.
type finding struct{ found, notFound *stats.Counter }

func (f finding) count(found bool) {
	if found {
		f.found.Inc()
	} else {
		f.notFound.Inc()
	}
}

func build(ctx extension.Context, cfg *inspectorv3.TlsInspector) message.ListenerFilter {
	scope := ctx.RootStats.Sub("tls_inspector")
	newFinding := func(name string) finding {
		return finding{scope.Counter(name + "_found"), scope.Counter(name + "_not_found")}
	}
	return &inspector{
		maxHello: int(compile.Uint32(cfg.GetMaxClientHelloSize(), defaultMaxHello)),
		onlyTLS:  cfg.GetCloseConnectionOnClientHelloParsingErrors(),
		ja3:      cfg.GetEnableJa3Fingerprinting().GetValue(),
		ja4:      cfg.GetEnableJa4Fingerprinting().GetValue(),
		tooLarge: scope.Counter("client_hello_too_large"),
		tls:      newFinding("tls"), sni: newFinding("sni"), alpn: newFinding("alpn"),
	}
}

func (in *inspector) Inspect(a *message.Arrival) error {
	hello, err := in.readHello(a)
	if err != nil {
		if errors.Is(err, errTooLarge) {
			in.tooLarge.Inc()
		}
		return err
	}
	in.tls.count(hello != nil)
	if hello == nil {
		if in.onlyTLS {
			return errNotTLS
		}
		return nil
	}
	in.sni.count(hello.ServerName != "")
	in.alpn.count(len(hello.SupportedProtos) > 0)
	a.Transport, a.Conn.ServerName, a.Protocols = message.TransportTLS, hello.ServerName, hello.SupportedProtos
	if in.ja3 {
		records, _ := a.Peek(1)
		a.Conn.JA3 = ja3(hello, legacyVersion(records))
	}
	if in.ja4 {
		a.Conn.JA4 = ja4(hello)
	}
	return nil
}

// readHello returns nil, and no error, if the client sent something else.
func (in *inspector) readHello(a *message.Arrival) (hello *tls.ClientHelloInfo, err error) {
	if first, err := a.Peek(1); err != nil || first[0] != handshakeRecord {
		return nil, err
	}
	view := &peekReader{peek: a.Peek, limit: in.maxHello}
	hello = clienthello.Read(view)
	return hello, view.err
}

// peekReader reads without consuming.
type peekReader struct {
	peek          func(int) ([]byte, error)
	offset, limit int
	// err is why a read failed.
	err error
}

func (c *peekReader) Read(p []byte) (int, error) {
	if c.offset >= c.limit {
		c.err = errTooLarge
		return 0, c.err
	}
	data, err := c.peek(c.offset + 1)
	n := copy(p, data[c.offset:min(len(data), c.limit)])
	c.offset, c.err = c.offset+n, err
	return n, err
}

package statsink

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// datagramWriter sends to a UDP or Unix socket.
type datagramWriter struct {
	network, address string
	// limit is the size up to which lines share a datagram.
	limit int
}

// compileDatagrams takes the fields of the sink at s.
func compileDatagrams(s compile.Scope, address *corev3.Address, limit *wrapperspb.UInt64Value) lineWriter {
	const largest = 65507
	w := &datagramWriter{network: "udp", limit: int(min(limit.GetValue(), largest))}
	if addr, ok := compile.Address(s.Field("address"), address); ok {
		if w.address = addr.String(); addr.Network() == "unix" {
			w.network = "unixgram"
		}
	}
	return w
}

// write takes a new socket each time, and so finds an agent that has restarted.
func (w *datagramWriter) write(ctx context.Context, lines []string) error {
	conn, err := new(net.Dialer).DialContext(ctx, w.network, w.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for len(lines) > 0 {
		count, size := 1, len(lines[0])
		for ; count < len(lines) && size+1+len(lines[count]) <= w.limit; count++ {
			size += 1 + len(lines[count])
		}
		if _, err := io.WriteString(conn, strings.Join(lines[:count], "\n")); err != nil {
			return err
		}
		lines = lines[count:]
	}
	return nil
}

func (*datagramWriter) close() {}

// streamWriter keeps one connection to a cluster.
type streamWriter struct {
	clusters extension.Clusters
	cluster  string
	// conn is nil while there is none. ended is closed once the server has let go of it.
	conn    net.Conn
	ended   chan struct{}
	reading sync.WaitGroup
}

func (w *streamWriter) write(ctx context.Context, lines []string) error {
	select {
	case <-w.ended:
		w.close()
	default:
	}
	if len(lines) == 0 {
		return nil
	}
	if w.conn == nil {
		if err := w.connect(ctx); err != nil {
			return err
		}
	}
	conn := w.conn
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, err := io.WriteString(conn, strings.Join(lines, "\n")+"\n")
	if err != nil {
		w.close()
	}
	return err
}

func (w *streamWriter) connect(ctx context.Context) error {
	cluster, ok := w.clusters.Get(w.cluster)
	if !ok {
		return fmt.Errorf("there is no cluster %q yet", w.cluster)
	}
	conn, err := cluster.Dial(ctx, &message.Info{Start: time.Now()}, extension.Selection{})
	if err != nil {
		return err
	}
	ended := make(chan struct{})
	w.conn, w.ended = conn, ended
	w.reading.Go(func() {
		defer close(ended)
		_, _ = io.Copy(io.Discard, conn)
	})
	return nil
}

func (w *streamWriter) close() {
	if w.conn != nil {
		_ = w.conn.Close()
		w.reading.Wait()
		w.conn, w.ended = nil, nil
	}
}

package tokenserver

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/tokenserver/endpoint"
)

func TestEachListenerBoundsItsConnections(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "sds.yaml")
	if err := os.WriteFile(path, []byte("{http: [{listen: '127.0.0.1:0'}], admin: '127.0.0.1:0', max_streams: 1}"), 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := Read(path)
	if err != nil {
		t.Fatal(err)
	}
	s, err := Start(f, Options{Log: slog.New(slog.DiscardHandler), Audit: io.Discard, LookupEnv: os.LookupEnv})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	dial := func(protocol endpoint.Protocol) net.Conn {
		conn, err := net.Dial("tcp", s.Addrs(protocol)[0].String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	isServed := func(conn net.Conn) bool {
		_, _ = fmt.Fprint(conn, "GET /ready HTTP/1.1\r\nHost: localhost\r\n\r\n")
		_, err := conn.Read(make([]byte, 1))
		return err == nil
	}
	var last net.Conn
	for i := range 1 + spareConnections {
		if last = dial(endpoint.HTTP); !isServed(last) {
			t.Fatalf("connection %d was closed", i+1)
		}
	}
	if isServed(dial(endpoint.HTTP)) {
		t.Error("one connection too many was served")
	}
	if !isServed(dial(endpoint.Admin)) {
		t.Error("the admin port was crowded out")
	}
	_ = last.Close()
	for deadline := time.Now().Add(httpTimeout / 3); !isServed(dial(endpoint.HTTP)); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a closed connection made no room")
		}
	}
}

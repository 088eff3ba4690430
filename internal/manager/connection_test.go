package manager

import (
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"testing"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// serveLocally returns the URL of a manager that answers 200.
func serveLocally(t *testing.T, store *stats.Store, shouldDrain func() bool) string {
	s, cfg := compiletest.NewResource(t).Scope(), &hcmv3.HttpConnectionManager{}
	m := &Manager{
		options: compileOptions(s, cfg), outbound: compileResponseRules(cfg), routes: &route.Table{},
		stats: newManagerStats(store.Root(), store.Root().Sub("listener")), log: s.Log(),
		chain: message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			return message.LocalReply(req, 200, "ok", ""), nil
		}),
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			serving.Go(func() {
				defer conn.Close()
				m.Serve(&message.Conn{Conn: conn, ShouldDrain: shouldDrain, Draining: t.Context(), Closing: t.Context()}, nil)
			})
		}
	})
	t.Cleanup(func() {
		_ = l.Close()
		serving.Wait()
	})
	return "http://" + l.Addr().String()
}

func TestDrainGoesWithAResponse(t *testing.T) {
	for name, enable := range map[string]func(*http.Protocols, bool){
		"HTTP/1": (*http.Protocols).SetHTTP1,
		"HTTP/2": (*http.Protocols).SetUnencryptedHTTP2,
	} {
		t.Run(name, func(t *testing.T) {
			var store stats.Store
			var draining atomic.Bool
			url := serveLocally(t, &store, draining.Load)
			transport := &http.Transport{Protocols: new(http.Protocols)}
			enable(transport.Protocols, true)
			defer transport.CloseIdleConnections()

			for i, step := range []struct{ drain, reused bool }{{false, false}, {false, true}, {true, true}, {false, false}} {
				draining.Store(step.drain)
				var reused bool
				ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(c httptrace.GotConnInfo) { reused = c.Reused }})
				req, _ := http.NewRequestWithContext(ctx, "GET", url, nil)
				resp, err := transport.RoundTrip(req)
				if err != nil {
					t.Fatal(err)
				}
				body, _ := io.ReadAll(resp.Body)
				_ = resp.Body.Close()
				if string(body) != "ok" || reused != step.reused || resp.Close != (step.drain && resp.ProtoMajor == 1) {
					t.Errorf("request %d: body %q, reused %t, connection: close %t", i, body, reused, resp.Close)
				}
			}
			if n := store.Root().Counter("downstream_cx_drain_close").Value(); n != 1 {
				t.Errorf("downstream_cx_drain_close = %d, want 1", n)
			}
		})
	}
}

package cluster

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

// Each connection is told to go away as soon as it has answered, with other requests on
// their way to it.
func TestGoAwayFailsNoPost(t *testing.T) {
	const clients, each = 8, 25
	var handled atomic.Int64
	server := newServer(t)
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		if handled.Add(1)%5 == 0 {
			w.Header().Set("Connection", "close")
		}
		_, _ = w.Write(body)
	})
	server.Start()
	r := start(t, at(server.Listener.Addr())+withHTTP(useHTTP2))

	var running sync.WaitGroup
	for range clients {
		running.Go(func() {
			for range each {
				sent := bytes.Repeat([]byte(rand.Text()), 1000)
				req := r.request("/")
				req.Method, req.Body, req.ContentLength = "POST", message.BytesBody(sent), int64(len(sent))
				if got, err := r.send(req); err != nil || got != string(sent) {
					t.Errorf("got %d bytes of %d back, %v", len(got), len(sent), err)
					return
				}
			}
		})
	}
	running.Wait()
	if got := handled.Load(); got != clients*each {
		t.Errorf("the server handled %d requests, want %d", got, clients*each)
	}
}

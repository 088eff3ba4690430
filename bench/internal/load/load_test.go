package load_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sendling/sendling/bench/internal/load"
)

func TestRepliesAreCountedAndChecked(t *testing.T) {
	var served atomic.Int64
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if served.Add(1); r.Header.Get("Authorization") != "token" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = io.WriteString(w, r.URL.Path[1:])
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	defer server.Close()

	for protocol, dial := range map[string]load.Dial{"HTTP/1.1": load.HTTP1, "HTTP/2": load.HTTP2(4)} {
		for _, tt := range []struct {
			path, authorization string
			want                error
		}{
			{"/right", "token", nil},
			{"/right", "another", load.StatusError("401")},
			{"/wrong", "token", load.ErrWrongBody},
			{"/rig", "token", load.ErrWrongBody},
			{"/rightly", "token", load.ErrWrongBody},
		} {
			for mode, run := range map[string]func(load.Group) (int, error){
				"saturated": func(g load.Group) (int, error) { return g.Saturate(time.Millisecond) },
				"paced": func(g load.Group) (int, error) {
					latencies, err := g.Pace(10_000, 2*time.Millisecond)
					return len(latencies), err
				},
			} {
				conn, err := dial(load.Target{
					Address: server.Listener.Addr().String(), Path: load.Always(tt.path), Authorization: load.Always(tt.authorization), Reply: []byte("right"),
				})
				if err != nil {
					t.Fatal(err)
				}
				before := served.Load()
				replies, err := run(load.Group{conn})
				conn.Close()
				// Requests that an earlier failure abandoned may still be arriving.
				if !errors.Is(err, tt.want) || err == nil && (replies == 0 || int64(replies) > served.Load()-before) {
					t.Errorf("%s, %s, %+v: %d replies of %d, %v", protocol, mode, tt, replies, served.Load()-before, err)
				}
			}
		}
	}
}

package connection

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/sendling/sendling/internal/message"
)

func (c *Connection) sendThroughCluster(ctx context.Context, req Request) (Stream, error) {
	lifetime, cancel := context.WithCancel(ctx)
	out := message.NewRequest(lifetime, cmp.Or(req.Method, http.MethodGet), req.URL.Host, req.URL.RequestURI())
	out.Scheme = req.URL.Scheme
	for _, name := range slices.Sorted(maps.Keys(req.Header)) {
		for _, value := range req.Header[name] {
			// Any of them may be a secret.
			out.Header.AddField(message.Field{Name: strings.ToLower(name), Value: value, Secrecy: message.Credential})
		}
	}
	if len(req.Body) > 0 {
		out.Body, out.ContentLength = message.BytesBody(req.Body), int64(len(req.Body))
	}
	handler := c.clusters.ConfidentialHandler
	if c.public || c.settings.AllowPlaintext {
		handler = c.clusters.Handler
	}
	resp, err := handler(c.cluster).RoundTrip(out)
	if err == nil && resp.Local {
		// As when a token is fetched through the very filter that is waiting for it.
		err = fmt.Errorf("one of its upstream filters refused the call with status %d (%s); use a cluster without that filter",
			resp.Status, out.Info.Details)
		resp.Close()
	}
	if err != nil {
		cancel()
		return Stream{}, c.failure(ctx, req, err)
	}
	head := Head{resp.Status, make(http.Header)}
	for _, field := range resp.Header.Fields() {
		head.Header.Add(field.Name, field.Value)
	}
	body := &clusterBody{cancel: cancel, resp: resp, read: message.BodyReader(resp.Body).Read}
	return Stream{head, body}, nil
}

// clusterBody may be closed during a Read, as the body of an http.Response may.
type clusterBody struct {
	cancel context.CancelFunc

	mu sync.Mutex
	// resp is nil once it is closed.
	resp *message.Response
	read func([]byte) (int, error)
}

func (b *clusterBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.resp == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.read(p)
}

func (b *clusterBody) Close() error {
	// Cancelling ends a Read. Without one it comes last, so that the upstream connection is kept.
	defer b.cancel()
	if !b.mu.TryLock() {
		b.cancel()
		b.mu.Lock()
	}
	defer b.mu.Unlock()
	if b.resp != nil {
		b.resp.Close()
		b.resp = nil
	}
	return nil
}

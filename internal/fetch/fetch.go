// Package fetch calls a configured HTTP endpoint, such as an identity provider's,
// through a cluster.
package fetch

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const (
	maxReplySize = 1 << 20
	// longestCall stands in for a timeout of zero, so that one hung call cannot end all refreshing.
	longestCall = time.Minute
)

// Clusters finds the cluster that carries a call.
type Clusters interface {
	Expect(s compile.Scope, name string)
	Handler(name string) message.Handler
}

// Endpoint is a compiled HttpUri. Equal configuration gives equal values.
type Endpoint struct {
	cluster                 string
	scheme, authority, path string
	timeout                 time.Duration
}

// Compile checks the URI and that its cluster exists or may yet be discovered. The scheme may be left out.
func Compile(s compile.Scope, clusters Clusters, cfg *corev3.HttpUri) Endpoint {
	e := Endpoint{cluster: cfg.GetCluster(), timeout: cfg.GetTimeout().AsDuration()}
	if e.timeout <= 0 {
		e.timeout = longestCall
	}
	if e.cluster != "" {
		clusters.Expect(s.Field("cluster"), e.cluster)
		s.Field("cluster").Need(e.cluster)
	}
	// No error quotes the URI, whose query or user part may hold a secret.
	const fix = "write it like https://idp.example.com/path"
	switch uri, err := parseURI(cfg.GetUri()); {
	case err != nil || uri.Host == "" || strings.Contains(uri.RawQuery, " "):
		s.Field("uri").Fail("this is not a valid URI", fix)
	case uri.Scheme != "" && uri.Scheme != "http" && uri.Scheme != "https":
		s.Field("uri").Fail("the scheme is neither http nor https", fix)
	case uri.User != nil:
		s.Field("uri").Fail("a user name or password in the URI is not supported", "remove it, and give the cluster a credential_injector")
	default:
		e.scheme, e.authority, e.path = uri.Scheme, uri.Host, uri.RequestURI()
	}
	return e
}

func parseURI(text string) (*url.URL, error) {
	if beforeQuery, _, _ := strings.Cut(text, "?"); !strings.Contains(beforeQuery, "://") {
		text = "//" + text
	}
	return url.Parse(text)
}

// String returns the URI without its query, for logs.
func (e Endpoint) String() string {
	path, _, _ := strings.Cut(e.path, "?")
	if e.scheme == "" {
		return e.authority + path
	}
	return e.scheme + "://" + e.authority + path
}

// Reply is a whole response.
type Reply struct {
	Status int
	Body   []byte
}

// Call sends one request within the endpoint's timeout. It follows no redirect.
func (e Endpoint) Call(ctx context.Context, clusters Clusters, method string, header []message.Field, body []byte) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	req := message.NewRequest(ctx, method, e.authority, e.path)
	req.Scheme = e.scheme
	for _, field := range header {
		req.Header.AddField(field)
	}
	if len(body) > 0 {
		req.Body, req.ContentLength = message.BytesBody(body), int64(len(body))
	}
	reply, err := exchange(clusters.Handler(e.cluster), req)
	switch {
	case err == nil:
		return reply, nil
	case errors.Is(err, message.ErrBodyTooLarge):
		return Reply{}, fmt.Errorf("the reply's %w of %d MiB", err, maxReplySize>>20)
	case errors.Is(errors.Unwrap(err), context.DeadlineExceeded):
		// The error says what the call was waiting for, such as a cluster that CDS has not sent.
		return Reply{}, fmt.Errorf("cluster %q gave no reply within %v: %w", e.cluster, e.timeout, err)
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return Reply{}, fmt.Errorf("cluster %q gave no whole reply within %v", e.cluster, e.timeout)
	}
	return Reply{}, fmt.Errorf("cluster %q: %w", e.cluster, err)
}

func exchange(handler message.Handler, req *message.Request) (Reply, error) {
	resp, err := handler.RoundTrip(req)
	if err != nil {
		return Reply{}, err
	}
	defer resp.Close()
	if resp.Local {
		// As when a token is fetched through the very filter that is waiting for it.
		return Reply{}, fmt.Errorf("one of its upstream filters refused the call with status %d (%s); use a cluster without that filter",
			resp.Status, req.Info.Details)
	}
	body, err := message.ReadAll(resp.Body, maxReplySize)
	return Reply{Status: resp.Status, Body: body}, err
}

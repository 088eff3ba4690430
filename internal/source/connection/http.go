package connection

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/source"
)

// maxReplySize has room for the largest Kubernetes Secret, in base64.
const maxReplySize = 4 << 20

// Request is an HTTP request.
type Request struct {
	// Method is GET if it is empty.
	Method string
	// URL has passed [Connection.URL] or [Connection.ParseURL].
	URL    *url.URL
	Header http.Header
	Body   []byte
}

// Head is the start of a response.
type Head struct {
	Status int
	Header http.Header
}

// Reply is a whole response.
type Reply struct {
	Head
	Body []byte
}

// Stream is a response that is still arriving. Its Body must be closed.
type Stream struct {
	Head
	Body io.ReadCloser
}

// Do sends a request, and reads the reply within the timeout. No status is an error.
func (c *Connection) Do(ctx context.Context, req Request) (Reply, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.Timeout(), c.lateness())
	defer cancel()
	stream, err := c.send(ctx, req)
	if err != nil {
		return Reply{}, err
	}
	defer stream.Body.Close()
	body, err := io.ReadAll(io.LimitReader(stream.Body, maxReplySize+1))
	switch {
	case err != nil:
		return Reply{}, c.failure(ctx, req, err)
	case len(body) > maxReplySize:
		return Reply{}, fmt.Errorf("%s: the reply is larger than %d MiB", Describe(req.URL), maxReplySize>>20)
	}
	return Reply{stream.Head, body}, nil
}

// Open sends a request, and waits for the head of the response within the timeout. The body
// lasts until ctx ends. No status is an error.
func (c *Connection) Open(ctx context.Context, req Request) (Stream, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := time.AfterFunc(c.Timeout(), func() { cancel(c.lateness()) })
	defer timer.Stop()
	stream, err := c.send(ctx, req)
	if err != nil {
		cancel(nil)
		return Stream{}, err
	}
	stream.Body = afterClose(stream.Body, func() { cancel(nil) })
	return stream, nil
}

func (c *Connection) lateness() error { return fmt.Errorf("no reply within %v", c.Timeout()) }

func (c *Connection) send(ctx context.Context, req Request) (Stream, error) {
	header := http.Header{"User-Agent": {"sendling"}}
	maps.Copy(header, req.Header)
	for name := range header {
		for _, value := range header[name] {
			if !httpguts.ValidHeaderFieldValue(value) {
				return Stream{}, fmt.Errorf("the value for the header %s has a line break or another control character", name)
			}
		}
	}
	req.Header = header
	if c.cluster != "" {
		return c.sendThroughCluster(ctx, req)
	}
	return c.sendDirectly(ctx, req)
}

func (c *Connection) failure(ctx context.Context, req Request, err error) error {
	if c.cluster != "" {
		if ctx.Err() != nil && errors.Unwrap(err) == nil {
			// One that wraps says what the call was waiting for, such as a cluster that CDS has not sent.
			err = context.Cause(ctx)
		}
		return fmt.Errorf("%s through cluster %q: %w", Describe(req.URL), c.cluster, err)
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%s: %w", Describe(req.URL), context.Cause(ctx))
	}
	return fmt.Errorf("%s: %w", Describe(req.URL), withoutReply(err))
}

// Paced marks err, the failure that the response stands for, with its Retry-After if it has one.
func (h Head) Paced(err error) error {
	if pause := h.RetryAfter(); pause > 0 {
		return source.RetryAfter(err, pause)
	}
	return err
}

// RetryAfter returns how long the server wishes to be left alone, or zero.
func (h Head) RetryAfter() time.Duration {
	text := h.Header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(text, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second
	}
	until, err := http.ParseTime(text)
	if err != nil {
		return 0
	}
	// The date is by the server's clock.
	now, err := http.ParseTime(h.Header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return max(until.Sub(now), 0)
}

// afterClose returns body, whose first Close also calls done.
func afterClose(body io.ReadCloser, done func()) io.ReadCloser {
	return closer{body, sync.OnceValue(func() error {
		defer done()
		return body.Close()
	})}
}

type closer struct {
	io.Reader
	close func() error
}

func (c closer) Close() error { return c.close() }

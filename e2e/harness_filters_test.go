package e2e

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// routeWith sends a prefix to the cluster "up", with one filter's configuration for that route.
func routeWith(prefix, filter, config string) string {
	return "{match: {prefix: " + prefix + "}, route: {cluster: up}, typed_per_filter_config: {" + filter + ": " + config + "}}"
}

const (
	otherRoutes = "{match: {prefix: /}, route: {cluster: up}}"
	filterOff   = `{"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true}`
)

// echoBody answers with the request's body and trailers.
func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
	if len(r.Trailer) > 0 {
		_ = http.NewResponseController(w).Flush()
	}
	for name, values := range r.Trailer {
		w.Header()[http.TrailerPrefix+name] = values
	}
}

func (c *client) postText(path, body string, headers ...string) reply {
	c.t.Helper()
	return c.do(c.request(http.MethodPost, path, strings.NewReader(body), headers...))
}

// postUnsized does not declare the body's length.
func (c *client) postUnsized(path, body string, trailer http.Header) reply {
	c.t.Helper()
	req := c.request(http.MethodPost, path, io.MultiReader(strings.NewReader(body)))
	req.Trailer = trailer
	return c.do(req)
}

// wantHeaders takes name, value, name, value. An empty value stands for none.
func wantHeaders(t *testing.T, header http.Header, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		wantEqual(t, pair[0], strings.Join(header.Values(pair[0]), "|"), pair[1])
	}
}

// finishOn sends its headers at once, and the body "finished" when release is closed.
func finishOn(release <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		select {
		case <-release:
			_, _ = io.WriteString(w, "finished")
		case <-r.Context().Done():
		}
	}
}

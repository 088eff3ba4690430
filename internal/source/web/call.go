package web

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/source/tokenreply"
)

// call is one request. The first failure in making it up stands, and keeps it from being sent.
type call struct {
	connection.Request
	conn *connection.Connection
	// hints say what a status means with this kind of server.
	hints map[int]string

	// secrets are what no message may echo.
	secrets []string
	err     error
	sent    time.Time
}

func newCall(conn *connection.Connection, method string, target *url.URL) *call {
	return &call{conn: conn, Request: connection.Request{Method: method, URL: target, Header: make(http.Header)}}
}

// fetched returns the plan of a source that gets text through conn.
func fetched(conn *connection.Connection, fetch func(context.Context) (*source.Value, error)) source.Plan {
	return source.Plan{Gives: source.Text, Fetch: fetch, Close: conn.Close}
}

// secret notes the outcome of getting a secret for the request, and returns the secret.
func (c *call) secret(text string, err error) string {
	if c.err == nil {
		c.err = err
	}
	c.secrets = append(c.secrets, text)
	return text
}

// input returns the text of a source that the request carries.
func (c *call) input(feed *source.Feed) string { return c.secret(feed.NeedText()) }

// send returns the reply, with an error too unless its status is 200 or 201.
func (c *call) send(ctx context.Context) (connection.Reply, error) {
	if c.err != nil {
		return connection.Reply{}, c.err
	}
	c.sent = time.Now()
	reply, err := c.conn.Do(ctx, c.Request)
	if err == nil && reply.Status != http.StatusOK && reply.Status != http.StatusCreated {
		err = c.refusal(reply)
	}
	return reply, err
}

// token sends the request, and returns the token at the dotted path field of the JSON reply.
func (c *call) token(ctx context.Context, field string) (*source.Value, error) {
	reply, err := c.send(ctx)
	if err != nil {
		return nil, err
	}
	return c.tokenIn(reply, field)
}

func (c *call) tokenIn(reply connection.Reply, field string) (*source.Value, error) {
	// Some providers refuse with status 200.
	if object := tokenreply.Decode(reply.Body); object.Text("error") != "" || len(object.Object("error")) > 0 {
		return nil, c.refusal(reply)
	}
	value, err := tokenreply.Parse(reply.Body, field, c.sent)
	if err != nil {
		return nil, c.unusable(err)
	}
	return value, nil
}

func (c *call) unusable(why error) error {
	return fmt.Errorf("the reply of %s: %w", connection.Describe(c.URL), why)
}

// refusal has nothing of the reply but its status and error code, as any prose may quote the request.
func (c *call) refusal(reply connection.Reply) error {
	var detail string
	if code := tokenreply.Decode(reply.Body).Text("error"); c.mayShow(code) {
		detail = " and error " + code
	}
	if hint := c.hints[reply.Status]; hint != "" {
		detail += "; " + hint
	} else if reply.Status/100 == 3 {
		detail += "; redirects are not followed, so give the final URL"
	}
	return reply.Paced(fmt.Errorf("%s answered with status %d%s", connection.Describe(c.URL), reply.Status, detail))
}

var (
	errorCode = regexp.MustCompile(`^[a-z_]{3,40}$`)
	// standardCode matches those of RFC 6749 and RFC 8693.
	standardCode = regexp.MustCompile(`^(invalid_(request|client|grant|scope|target)|unauthorized_client|unsupported_grant_type)$`)
)

// mayShow is true if code looks like an error code, and shares no run of characters with a secret.
func (c *call) mayShow(code string) bool {
	if !errorCode.MatchString(code) {
		return false
	}
	return standardCode.MatchString(code) || !slices.ContainsFunc(append(slices.Clip(c.secrets), c.URL.RawQuery), func(secret string) bool {
		const longestSharedRun = 5
		secret = strings.ToLower(secret)
		run := min(longestSharedRun+1, len(secret), len(code))
		for i := 0; run > 0 && i+run <= len(code); i++ {
			if strings.Contains(secret, code[i:i+run]) {
				return true
			}
		}
		return false
	})
}

// below returns root with paths appended, whose slashes alone are not escaped.
func below(root *url.URL, paths ...string) *url.URL {
	joined := *root
	joined.Path, joined.RawPath = strings.TrimRight(root.Path, "/"), ""
	for _, path := range paths {
		joined.Path += "/" + strings.Trim(path, "/")
	}
	return &joined
}

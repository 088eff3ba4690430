package web

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/source/tokenreply"
)

// tokenURL is a GET that gives a token.
type tokenURL struct {
	conn          *connection.Connection
	request       connection.Request
	secretHeaders map[string]*source.Feed
	// bearer may be nil.
	bearer *source.Feed
	field  string
}

func planURL(c source.Context, cfg *secretsv1.TokenUrl) source.Plan {
	u := &tokenURL{
		conn: connection.Compile(c.Field("connection"), cfg.GetConnection()), field: cfg.GetJsonField(),
		secretHeaders: make(map[string]*source.Feed),
	}
	tokenreply.CheckField(c.Scope.Field("json_field"), u.field)
	names := make(headerNames)
	if cfg.GetBearer() != nil {
		u.bearer, names["Authorization"] = c.Field("bearer").Text(cfg.GetBearer()), true
	}
	u.request.Header = make(http.Header)
	for _, name := range slices.Sorted(maps.Keys(cfg.GetHeaders())) {
		at, value := c.Field("headers").Key(name), cfg.GetHeaders()[name]
		if !httpguts.ValidHeaderFieldValue(value) {
			at.Fail("the value has a line break or another control character", "remove that")
		}
		u.request.Header.Set(names.claim(at, name), value)
	}
	for _, name := range slices.Sorted(maps.Keys(cfg.GetSecretHeaders())) {
		at := c.Field("secret_headers").Key(name)
		u.secretHeaders[names.claim(at, name)] = at.Text(cfg.GetSecretHeaders()[name])
	}
	exposure := connection.Exposure(len(u.secretHeaders) > 0 || names["Authorization"])
	u.request.URL = u.conn.URL(c.Scope.Field("url"), cfg.GetUrl(), exposure)
	return fetched(u.conn, u.fetch)
}

// headerNames are those that a request has so far, in canonical form.
type headerNames map[string]bool

func (h headerNames) claim(c source.Context, name string) string {
	name = http.CanonicalHeaderKey(name)
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		c.Fail("this is not a header's name", "use letters, digits and hyphens")
	case slices.Contains([]string{"Host", "Connection", "Content-Length", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}, name):
		c.Fail("this header follows from the URL and the protocol", "remove it")
	case h[name]:
		c.Fail("headers, secret_headers or bearer sets this header already", "keep one of them")
	}
	h[name] = true
	return name
}

func (u *tokenURL) fetch(ctx context.Context) (*source.Value, error) {
	call := newCall(u.conn, http.MethodGet, u.request.URL)
	for name := range u.request.Header {
		call.Header.Set(name, call.secret(u.request.Header.Get(name), nil))
	}
	for name, feed := range u.secretHeaders {
		call.Header.Set(name, call.input(feed))
	}
	if u.bearer != nil {
		call.Header.Set("Authorization", "Bearer "+call.input(u.bearer))
	}
	reply, err := call.send(ctx)
	if err != nil {
		return nil, err
	}
	text := tokentext.Trim(reply.Body)
	if u.field != "" || strings.HasPrefix(text, "{") {
		reply.Body = []byte(text)
		return call.tokenIn(reply, u.field)
	}
	if !isBareSecret(text, reply.Header.Get("Content-Type")) {
		return nil, call.unusable(errors.New("it is neither a token, PEM nor a JSON object, and may be an error page"))
	}
	return source.NewText(text, time.Time{}), nil
}

// bareToken is printable ASCII, without the spaces of prose or the brackets and quotes of markup.
var bareToken = regexp.MustCompile(`^[^\x00-\x20\x7f-\x{10ffff}<>"\[\]{}]+$`)

func isBareSecret(text, contentType string) bool {
	contentType = strings.ToLower(contentType)
	if strings.Contains(contentType, "html") || strings.Contains(contentType, "json") {
		// Servers label a bare token carelessly, but a JWT is unmistakable.
		return bareToken.MatchString(text) && !tokentext.Expiry(text).IsZero()
	}
	return bareToken.MatchString(text) || strings.HasPrefix(text, "-----BEGIN ")
}

package manager

import (
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// underscoreRule says what becomes of a field such as x_user, which some servers take for x-user.
type underscoreRule struct {
	action corev3.HttpProtocolOptions_HeadersWithUnderscoresAction
}

// apply reports false if the request must be refused.
func (r underscoreRule) apply(header *message.Header) bool {
	hasUnderscore := func(f message.Field) bool { return strings.Contains(f.Name, "_") }
	switch r.action {
	case corev3.HttpProtocolOptions_REJECT_REQUEST:
		return !slices.ContainsFunc(header.Fields(), hasUnderscore)
	case corev3.HttpProtocolOptions_DROP_HEADER:
		header.DelFunc(hasUnderscore)
	}
	return true
}

// applyToTrailer has the rule applied when req's body ends.
func (r underscoreRule) applyToTrailer(req *message.Request) {
	if r.action != corev3.HttpProtocolOptions_ALLOW {
		req.Body = &checkedBody{Body: req.Body, req: req, rule: r}
	}
}

func underscoreBreach(req *message.Request) *codec.BadRequest {
	return breach(req, 400, "unexpected_underscore")
}

// checkedBody fails in place of ending if its trailer is refused, so the upstream never
// gets the whole request.
type checkedBody struct {
	message.Body
	req  *message.Request
	rule underscoreRule
}

func (b *checkedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if bodyedit.IsEnd(err) {
		if trailer := b.Trailer(); trailer != nil && !b.rule.apply(trailer) {
			why := underscoreBreach(b.req)
			b.req.Cancel(why)
			return nil, why
		}
	}
	return chunk, err
}

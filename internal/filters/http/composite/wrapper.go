package composite

import (
	"errors"
	"sync/atomic"

	matchingv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/matching/v3"
	compositev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/composite/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
)

// wrapper is an ExtensionWithMatcher around any filter but the composite one.
type wrapper struct {
	name  string
	own   *choices
	inner message.Filter
}

func (s side) compileWrapper(ctx extension.Context, cfg *matchingv3.ExtensionWithMatcher) message.Filter {
	at, packed := ctx.Field("extension_config").Field("typed_config"), cfg.GetExtensionConfig().GetTypedConfig()
	if inner := new(compositev3.Composite); packed.MessageIs(inner) && compile.Unpack(at.Scope, packed, inner) {
		if inner.GetMatcher() != nil {
			at.Field("matcher").Fail("the ExtensionWithMatcher around this filter does the matching", "move it to xds_matcher")
		}
		f := s.newComposite(at, inner)
		f.own.matcher = compileEither(ctx.Scope, cfg, f.place(ctx))
		return f
	}
	w := &wrapper{name: ctx.FilterName, own: new(choices), inner: s.nested(ctx).Compile(at, packed)}
	inputs := unified.RequestInputs | unified.Response | unified.ResponseTrailers
	w.own.matcher = compileEither(ctx.Scope, cfg, w.own.place(ctx, s, inputs, func(s compile.Scope, a *action) {
		if !a.skip {
			s.Fail("only the composite filter executes filters", "use SkipFilter, or wrap a Composite")
		}
	}))
	if w.own.matcher == nil {
		ctx.Warn("there is no matcher, so as in Envoy the filter is skipped unless a route gives one")
	}
	return w
}

func compileEither(s compile.Scope, cfg *matchingv3.ExtensionWithMatcher, place unified.Place[*action]) *unified.Matcher[*action] {
	if cfg.GetXdsMatcher() == nil {
		return unified.CompileLegacy(s.Field("matcher"), cfg.GetMatcher(), place)
	}
	if cfg.GetMatcher() != nil {
		s.Field("matcher").Warn("xds_matcher takes its place, as in Envoy")
	}
	return unified.Compile(s.Field("xds_matcher"), cfg.GetXdsMatcher(), place)
}

// RoundTrip runs the filter until the matcher says to skip it.
func (w *wrapper) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if matcher := extension.PerRoute(req, w.name, w.own).matcher; matcher != nil {
		switch chosen, result := matcher.Evaluate(unified.Data{Request: req}, nil); {
		case result == unified.Pending && matcher.Uses(unified.Response|unified.ResponseTrailers):
			return (&undecided{matcher: matcher, req: req, next: next}).around(w.inner)
		case result != unified.Matched:
			return w.inner.RoundTrip(req, next)
		case !chosen.skip:
			return cannotRun(req), nil
		}
	}
	w.Skipped(req)
	return next.RoundTrip(req)
}

// Skipped implements [message.SkipAware].
func (w *wrapper) Skipped(req *message.Request) {
	if aware, ok := w.inner.(message.SkipAware); ok {
		aware.Skipped(req)
	}
}

// errWithheld is what a filter gets in place of a response that it must not touch.
var errWithheld = errors.New("the filter is skipped for this response")

// undecided is an exchange whose response decides whether the filter goes on with it.
type undecided struct {
	matcher *unified.Matcher[*action]
	req     *message.Request
	next    message.Handler

	withheld *message.Response
	// tap is set if only the trailers can decide.
	tap *tappedBody
}

func (u *undecided) around(filter message.Filter) (*message.Response, error) {
	resp, err := filter.RoundTrip(u.req, u)
	if u.withheld != nil {
		if resp != nil {
			resp.Close()
		}
		return u.withheld, nil
	}
	if u.tap != nil && resp != nil && resp.Body != nil {
		resp.Body = &restoredBody{Body: resp.Body, tap: u.tap}
	}
	return resp, err
}

// RoundTrip is the filter's next handler.
func (u *undecided) RoundTrip(req *message.Request) (*message.Response, error) {
	if u.withheld != nil {
		return nil, errWithheld
	}
	resp, err := u.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	switch _, result := u.matcher.Evaluate(unified.Data{Request: u.req, Response: resp}, nil); {
	case result == unified.Matched:
		u.withheld = resp
		return nil, errWithheld
	case result == unified.Pending && resp.Body != nil:
		u.tap = &tappedBody{Body: resp.Body, exchange: u, head: message.Response{Status: resp.Status, Header: resp.Header.Clone(), Local: resp.Local}}
		resp.Body = u.tap
	}
	return resp, nil
}

// tappedBody keeps the trailers as the filter is given them.
type tappedBody struct {
	message.Body
	exchange *undecided
	head     message.Response
	trailer  atomic.Pointer[message.Header]
}

func (b *tappedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if bodyedit.IsEnd(err) && b.trailer.Load() == nil && b.Trailer() != nil {
		b.trailer.Store(new(b.Trailer().Clone()))
	}
	return chunk, err
}

// restoredBody undoes the filter's changes to trailers that call for skipping it.
type restoredBody struct {
	message.Body
	tap     *tappedBody
	decided bool
	// untouched is nil unless the filter is skipped.
	untouched *message.Header
}

func (b *restoredBody) Trailer() *message.Header {
	if trailer, u := b.tap.trailer.Load(), b.tap.exchange; trailer != nil && !b.decided {
		b.decided = true
		if _, skip := u.matcher.Match(unified.Data{Request: u.req, Response: &b.tap.head, ResponseTrailer: trailer}); skip {
			b.untouched = trailer
		}
	}
	if b.untouched != nil {
		return b.untouched
	}
	return b.Body.Trailer()
}

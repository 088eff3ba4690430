// Package statefulsession is the HTTP filter that keeps a client with one endpoint, whose
// address it hands to the client in a cookie or a header.
package statefulsession

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	sessionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/stateful_session/v3"
	cookiev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/stateful_session/cookie/v3"
	envelopev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/stateful_session/envelope/v3"
	headerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/stateful_session/header/v3"
	httptypev3 "github.com/envoyproxy/go-control-plane/envoy/type/http/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.stateful_session.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&sessionv3.StatefulSession{}, "session_state", "strict", "stat_prefix", "status_on_strict_destination_not_found"),
			support.Honour(&sessionv3.StatefulSessionPerRoute{}, "disabled", "stateful_session"),
			support.Honour(&cookiev3.CookieBasedSessionState{}, "cookie"),
			support.Honour(&httptypev3.Cookie{}, "name", "ttl", "path", "attributes"),
			support.Honour(&httptypev3.CookieAttribute{}, "name", "value"),
			support.Honour(&headerv3.HeaderBasedSessionState{}, "name"),
			support.Honour(&envelopev3.EnvelopeSessionState{}, "header"),
			support.Honour(&envelopev3.EnvelopeSessionState_Header{}, "name"),
		},
		HTTPFilter:  extension.NewFactory(newFilter),
		RouteConfig: extension.NewFactory(newRouteSettings),
	}
}

// carrier is the means by which a client holds its endpoint's address.
type carrier interface {
	// take returns the address in req, or "". It reports false if the request is outside the session.
	take(req *message.Request) (address string, applies bool)
	// give hands out the address that served a request. moved is false if the client had asked for it.
	give(resp *message.Response, address string, moved bool)
}

// settings are the filter's own, or a route's in their place.
type settings struct {
	// carrier is nil if there are no sessions.
	carrier carrier
	strict  bool
	// statusIfMissing is zero to leave the router's reply as it is.
	statusIfMissing int

	routed, failedOpen, failedClosed, noSession *stats.Counter
}

func (*settings) IsFilterConfig() {}

func compileSettings(s compile.Scope, cfg *sessionv3.StatefulSession) *settings {
	status := int(cfg.GetStatusOnStrictDestinationNotFound())
	if status != 0 && (status < 200 || status > 599) {
		s.Field("status_on_strict_destination_not_found").Failf("write one from 200 to 599", "%d is not a final status", status)
	}
	unseen := new(stats.Counter)
	return &settings{
		carrier: compileCarrier(s.Field("session_state").Field("typed_config"), cfg.GetSessionState()),
		strict:  cfg.GetStrict(), statusIfMissing: status,
		routed: unseen, failedOpen: unseen, failedClosed: unseen, noSession: unseen,
	}
}

func compileCarrier(s compile.Scope, cfg *corev3.TypedExtensionConfig) carrier {
	if cfg == nil {
		return nil
	}
	// A type that cannot be decoded is nil here.
	switch typed, _ := cfg.GetTypedConfig().UnmarshalNew(); typed := typed.(type) {
	case *cookiev3.CookieBasedSessionState:
		return compileCookie(s.Field("cookie"), typed.GetCookie())
	case *headerv3.HeaderBasedSessionState:
		return header(compile.HeaderName(s.Field("name"), typed.GetName()))
	case *envelopev3.EnvelopeSessionState:
		return envelope(compile.HeaderName(s.Field("header").Field("name"), typed.GetHeader().GetName()))
	}
	s.Fail("this is not a kind of session state", "use CookieBasedSessionState, HeaderBasedSessionState or EnvelopeSessionState")
	return nil
}

func newRouteSettings(ctx extension.Context, cfg *sessionv3.StatefulSessionPerRoute) message.FilterConfig {
	return compileSettings(ctx.Scope.Field("stateful_session"), cfg.GetStatefulSession())
}

type filter struct {
	name string
	own  *settings
}

func newFilter(ctx extension.Context, cfg *sessionv3.StatefulSession) message.Filter {
	own := compileSettings(ctx.Scope, cfg)
	if prefix := cfg.GetStatPrefix(); prefix != "" {
		scope := ctx.Stats.Sub("stateful_session").Sub(prefix)
		own.routed, own.failedOpen = scope.Counter("routed"), scope.Counter("failed_open")
		own.failedClosed, own.noSession = scope.Counter("failed_closed"), scope.Counter("no_session")
	}
	return &filter{name: ctx.FilterName, own: own}
}

// RoundTrip asks the cluster for the session's endpoint, and tells the client if another served it.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	s, info := f.own, req.Info
	if info.Route != nil {
		if ofRoute, ok := info.Route.FilterConfig(f.name).(*settings); ok {
			s = ofRoute
		}
	}
	var wanted string
	applies := s.carrier != nil
	if applies {
		wanted, applies = s.carrier.take(req)
	}
	if wanted != "" {
		info.Preferred = &message.PreferredHost{Address: wanted, Strict: s.strict}
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	served := info.Upstream.Host
	switch {
	case served == "":
		return s.unserved(req, resp, wanted), nil
	case wanted == "":
		s.noSession.Inc()
	case served == wanted:
		s.routed.Inc()
	default:
		s.failedOpen.Inc()
	}
	if applies {
		s.carrier.give(resp, served, served != wanted)
	}
	return resp, nil
}

// unserved returns the reply to a request for which no endpoint was picked.
func (s *settings) unserved(req *message.Request, resp *message.Response, wanted string) *message.Response {
	info := req.Info
	if wanted == "" || !s.strict || info.Flags&message.NoHealthyUpstream == 0 {
		return resp
	}
	s.failedClosed.Inc()
	if s.statusIfMissing == 0 || info.Preferred == nil || !info.Preferred.Missing {
		return resp
	}
	resp.Close()
	return message.LocalReply(req, s.statusIfMissing, message.ErrNoHealthyUpstream.Error(), info.Details)
}

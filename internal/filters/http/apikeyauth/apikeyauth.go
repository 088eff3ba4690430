// Package apikeyauth is the filter that knows clients by their API keys.
package apikeyauth

import (
	"cmp"
	"crypto/sha256"
	"slices"

	keyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/api_key_auth/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&keyv3.ApiKeyAuth{}, "credentials", "key_sources", "forwarding"),
			support.Honour(&keyv3.ApiKeyAuthPerRoute{}, "credentials", "key_sources", "allowed_clients", "forwarding"),
			support.Honour(&keyv3.Credential{}, "key", "client"),
			support.Honour(&keyv3.KeySource{}, "header", "query", "cookie"),
			support.Honour(&keyv3.Forwarding{}, "header", "hide_credentials"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *keyv3.ApiKeyAuth) message.Filter {
			scope := ctx.Stats.Sub("api_key_auth")
			return &filter{
				name: ctx.FilterName, own: compileSettings(ctx, cfg),
				allowed: scope.Counter("allowed"), unauthorized: scope.Counter("unauthorized"), forbidden: scope.Counter("forbidden"),
			}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *keyv3.ApiKeyAuthPerRoute) message.FilterConfig {
			s := compileSettings(ctx, cfg)
			s.allowedClients = cfg.GetAllowedClients()
			return s
		}),
	}
}

type settings struct {
	// clients is by the hash of the key, so that the time of a look-up tells nothing of one.
	clients        map[[sha256.Size]byte]string
	sources        []source
	forwarding     *forwarding
	allowedClients []string
}

func (settings) IsFilterConfig() {}

type forwarding struct {
	clientHeader string
	hidesKey     bool
}

type config interface {
	GetCredentials() []*keyv3.Credential
	GetKeySources() []*keyv3.KeySource
	GetForwarding() *keyv3.Forwarding
}

func compileSettings(ctx extension.Context, cfg config) settings {
	s := settings{clients: make(map[[sha256.Size]byte]string), sources: compileSources(ctx.Field("key_sources"), cfg.GetKeySources())}
	for i, credential := range cfg.GetCredentials() {
		at, hash := ctx.Field("credentials").Index(i), sha256.Sum256([]byte(credential.GetKey()))
		if _, repeated := s.clients[hash]; repeated {
			at.Fail("an earlier credential has the same key", "give each client its own")
		}
		if !httpguts.ValidHeaderFieldValue(credential.GetClient()) {
			at.Field("client").Fail("it has a control character", "use a name that a header can carry")
		}
		s.clients[hash] = headeredit.TrimSpace(credential.GetClient())
	}
	if f := cfg.GetForwarding(); f != nil {
		s.forwarding = &forwarding{hidesKey: f.GetHideCredentials()}
		if f.GetHeader() != "" {
			s.forwarding.clientHeader = compile.HeaderName(ctx.Scope.Field("forwarding").Field("header"), f.GetHeader())
		}
	}
	return s
}

type filter struct {
	name                             string
	own                              settings
	allowed, unauthorized, forbidden *stats.Counter
}

// on returns the route's settings, with the filter's where it has none.
func (f *filter) on(req *message.Request) settings {
	s := extension.PerRoute(req, f.name, f.own)
	if len(s.clients) == 0 {
		s.clients = f.own.clients
	}
	if len(s.sources) == 0 {
		s.sources = f.own.sources
	}
	s.forwarding = cmp.Or(s.forwarding, f.own.forwarding)
	return s
}

// Skipped keeps a client from naming itself on a route that checks nobody.
func (f *filter) Skipped(req *message.Request) { f.dropClaimedNames(req, f.on(req)) }

// dropClaimedNames covers the filter's header too, since an upstream may believe it on a route that names another.
func (f *filter) dropClaimedNames(req *message.Request, route settings) {
	for _, forward := range [...]*forwarding{f.own.forwarding, route.forwarding} {
		if forward != nil {
			req.Header.DelFunc(func(field message.Field) bool { return field.Name == forward.clientHeader && !field.Vouched })
		}
	}
}

// RoundTrip refuses a request without the key of a client that the route allows.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	s := f.on(req)
	var key string
	for _, place := range s.sources {
		if key = place.read(req); key != "" {
			break
		}
	}
	client, known := s.clients[sha256.Sum256([]byte(key))]
	switch {
	case len(s.sources) == 0:
		return f.deny(req, "missing_key_sources"), nil
	case len(s.clients) == 0:
		return f.deny(req, "missing_credentials"), nil
	case key == "":
		return f.deny(req, "missing_api_key"), nil
	case !known:
		return f.deny(req, "unkonwn_api_key"), nil //nolint:misspell // Envoy's spelling, which logs are searched for
	case len(s.allowedClients) > 0 && !slices.Contains(s.allowedClients, client):
		f.forbidden.Inc()
		return message.LocalReply(req, 403, "Client is forbidden.", "client_not_allowed"), nil
	}
	f.dropClaimedNames(req, s)
	if forward := s.forwarding; forward != nil {
		if forward.hidesKey {
			for _, place := range s.sources {
				place.remove(req)
			}
		}
		if forward.clientHeader != "" {
			req.Header.SetField(message.Field{Name: forward.clientHeader, Value: client, Vouched: true})
		}
	}
	f.allowed.Inc()
	return next.RoundTrip(req)
}

func (f *filter) deny(req *message.Request, details string) *message.Response {
	f.unauthorized.Inc()
	return message.LocalReply(req, 401, "Client authentication failed.", details)
}

// Package basicauth is the filter that checks a user's name and password against an htpasswd file.
package basicauth

import (
	"cmp"
	"encoding/base64"
	"slices"
	"strconv"
	"strings"

	basicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/basic_auth/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const maxRealm = 256

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&basicv3.BasicAuth{},
				"users", "forward_username_header", "authentication_header", "allow_missing", "emit_dynamic_metadata", "realm"),
			support.Honour(&basicv3.BasicAuthPerRoute{}, "users", "realm"),
		},
		HTTPFilter: extension.NewFactory(compileFilter),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *basicv3.BasicAuthPerRoute) message.FilterConfig {
			return &area{compileUsers(ctx.Scope.Field("users"), cfg.GetUsers()), cfg.GetRealm()}
		}),
	}
}

// area is who may use a route.
type area struct {
	users users
	realm string
}

func (*area) IsFilterConfig() {}

type filter struct {
	cfg                      *basicv3.BasicAuth
	name, header, userHeader string
	own                      *area
	allowed, denied          *stats.Counter
}

func compileFilter(ctx extension.Context, cfg *basicv3.BasicAuth) message.Filter {
	f := &filter{
		cfg: cfg, name: ctx.FilterName,
		header:  compile.HeaderName(ctx.Scope.Field("authentication_header"), cmp.Or(cfg.GetAuthenticationHeader(), "authorization")),
		own:     &area{compileUsers(ctx.Scope.Field("users"), cfg.GetUsers()), cfg.GetRealm()},
		allowed: ctx.Stats.Sub("basic_auth").Counter("allowed"),
		denied:  ctx.Stats.Sub("basic_auth").Counter("denied"),
	}
	if name := cfg.GetForwardUsernameHeader(); name != "" {
		f.userHeader = compile.HeaderName(ctx.Scope.Field("forward_username_header"), name)
	}
	ctx.LogSinks.Conceal(ctx.Scope, format.TokenPlaces{Headers: []string{f.header}})
	return f
}

// Skipped keeps a client from naming itself on a route that checks nobody.
func (f *filter) Skipped(req *message.Request) {
	req.Header.DelFunc(func(field message.Field) bool { return field.Name == f.userHeader && !field.Vouched })
}

// RoundTrip refuses a request without a known name and password.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	a := extension.PerRoute(req, f.name, f.own)
	value, found := req.Header.Lookup(f.header)
	if found {
		// A second line is not checked, and the upstream might believe that one.
		fields := req.Header.Fields()
		req.Header.SetField(fields[slices.IndexFunc(fields, func(field message.Field) bool { return field.Name == f.header })])
	}
	// An upstream may take a tab for a space, and the password then has to be checked.
	scheme, token, _ := strings.Cut(strings.ReplaceAll(value, "\t", " "), " ")
	isBasic := strings.EqualFold(scheme, "basic")
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(token), "="))
	user, password, paired := strings.Cut(string(decoded), ":")
	switch {
	case !isBasic && f.cfg.GetAllowMissing():
		f.Skipped(req)
		return next.RoundTrip(req)
	case !found:
		return f.deny(req, a, "Missing username and password.", "no_credential_for_basic_auth"), nil
	case !isBasic:
		return f.deny(req, a, "Expected 'Basic' authentication scheme.", "invalid_scheme_for_basic_auth"), nil
	case err != nil || !paired:
		return f.deny(req, a, "Invalid basic credential format.", "invalid_format_for_basic_auth"), nil
	case !a.users.know(user, password):
		return f.deny(req, a, "Invalid username/password combination.", "invalid_credential_for_basic_auth"), nil
	}
	if f.userHeader != "" {
		req.Header.SetField(message.Field{Name: f.userHeader, Value: user, Vouched: true})
	}
	if f.cfg.GetEmitDynamicMetadata() {
		req.Info.SetMetadata(f.name, "username", structpb.NewStringValue(user))
	}
	f.allowed.Inc()
	return next.RoundTrip(req)
}

func (f *filter) deny(req *message.Request, a *area, why, details string) *message.Response {
	f.denied.Inc()
	realm := cmp.Or(a.realm, f.own.realm, req.Scheme+"://"+req.Authority+req.Path[:min(len(req.Path), maxRealm)])
	resp := message.LocalReply(req, 401, "User authentication failed. "+why, details)
	resp.Header.Add("www-authenticate", "Basic realm="+strconv.Quote(realm))
	return resp
}

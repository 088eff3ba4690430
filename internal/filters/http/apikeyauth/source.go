package apikeyauth

import (
	"strings"

	keyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/api_key_auth/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// source is one place in a request where a key may be. Just one of its names is set.
type source struct{ header, parameter, cookie string }

// compileSources also keeps those places out of access logs.
func compileSources(ctx extension.Context, list []*keyv3.KeySource) (sources []source) {
	var places format.TokenPlaces
	for i, cfg := range list {
		var s source
		switch {
		case cfg.GetHeader() != "":
			s.header = compile.HeaderName(ctx.Scope.Index(i).Field("header"), cfg.GetHeader())
			places.Headers = append(places.Headers, s.header)
		case cfg.GetQuery() != "":
			s.parameter = cfg.GetQuery()
			places.Params = append(places.Params, s.parameter)
		case cfg.GetCookie() != "":
			s.cookie = cfg.GetCookie()
			places.Headers = append(places.Headers, "cookie")
		default:
			ctx.Index(i).Fail("no place is named", "set header, query or cookie")
		}
		sources = append(sources, s)
	}
	ctx.LogSinks.Conceal(ctx.Scope, places)
	return sources
}

func (s source) read(req *message.Request) (key string) {
	switch {
	case s.header != "":
		key = strings.TrimPrefix(req.Header.Get(s.header), "Bearer ")
	case s.parameter != "":
		key, _ = lookup.DecodedQuery(req.Path, s.parameter)
	default:
		key, _ = lookup.Cookie(&req.Header, s.cookie)
	}
	return key
}

func (s source) remove(req *message.Request) {
	switch {
	case s.header != "":
		req.Header.Del(s.header)
	case s.parameter != "":
		req.Path = lookup.WithoutQuery(req.Path, s.parameter)
	default:
		lookup.DropCookies(&req.Header, func(name string) bool { return name == s.cookie })
	}
}

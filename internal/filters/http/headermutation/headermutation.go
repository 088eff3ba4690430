// Package headermutation is the filter that changes headers, trailers and query parameters.
package headermutation

import (
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	mutationv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/header_mutation/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Extension registers the filter, for downstream and upstream chains.
func Extension() extension.Extension {
	factory := extension.NewFactory(func(ctx extension.Context, cfg *mutationv3.HeaderMutation) message.Filter {
		return &filter{ctx.FilterName, compileMutations(ctx.Scope.Field("mutations"), cfg.GetMutations()), cfg.GetMostSpecificHeaderMutationsWins()}
	})
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&mutationv3.HeaderMutation{}, "mutations", "most_specific_header_mutations_wins"),
			support.Honour(&mutationv3.HeaderMutationPerRoute{}, "mutations"),
			support.Honour(&mutationv3.Mutations{},
				"request_mutations", "query_parameter_mutations", "response_mutations", "request_trailers_mutations",
				"response_trailers_mutations", "formatters"),
			support.Honour(&corev3.KeyValueMutation{}, "append", "remove"),
			support.Honour(&corev3.KeyValueAppend{}, "record", "action"),
			support.Honour(&corev3.KeyValuePair{}, "key", "value"),
		},
		HTTPFilter:         factory,
		UpstreamHTTPFilter: factory,
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *mutationv3.HeaderMutationPerRoute) message.FilterConfig {
			return compileMutations(ctx.Scope.Field("mutations"), cfg.GetMutations())
		}),
	}
}

type mutations struct {
	request, requestTrailer, response, responseTrailer headeredit.Mutations
	query                                              []queryMutation
}

func (*mutations) IsFilterConfig() {}

func compileMutations(s compile.Scope, cfg *mutationv3.Mutations) *mutations {
	format.CheckFormatters(s.Field("formatters"), cfg.GetFormatters())
	m := &mutations{
		request:         headeredit.CompileMutations(s.Field("request_mutations"), cfg.GetRequestMutations()),
		requestTrailer:  headeredit.CompileMutations(s.Field("request_trailers_mutations"), cfg.GetRequestTrailersMutations()),
		response:        headeredit.CompileResponseMutations(s.Field("response_mutations"), cfg.GetResponseMutations()),
		responseTrailer: headeredit.CompileResponseMutations(s.Field("response_trailers_mutations"), cfg.GetResponseTrailersMutations()),
	}
	for i, parameter := range cfg.GetQueryParameterMutations() {
		m.query = append(m.query, compileQueryMutation(s.Field("query_parameter_mutations").Index(i), parameter))
	}
	return m
}

type filter struct {
	name             string
	own              *mutations
	mostSpecificLast bool
}

// levels returns the filter's own mutations and then the route's, in the order in which they apply.
func (f *filter) levels(req *message.Request) []*mutations {
	levels := []*mutations{f.own}
	for _, config := range route.FilterConfigs(req.Info.Route, f.name) {
		if m, ok := config.(*mutations); ok {
			levels = append(levels, m)
		}
	}
	if !f.mostSpecificLast {
		slices.Reverse(levels[1:])
	}
	return levels
}

// RoundTrip changes trailers only where a body has some.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	levels, in := f.levels(req), format.Input{Request: req, Info: req.Info}
	var requestTrailer, responseTrailer headeredit.Mutations
	for _, m := range levels {
		m.request.Apply(&req.Header, in)
		for _, mutate := range m.query {
			if strings.HasPrefix(req.Path, "/") {
				req.Path = mutate(in)
			}
		}
		requestTrailer, responseTrailer = append(requestTrailer, m.requestTrailer...), append(responseTrailer, m.responseTrailer...)
	}
	if req.Body != nil && len(requestTrailer) > 0 {
		req.Body = mutateTrailer(req.Body, requestTrailer, snapshot(req))
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	in.Response = resp
	for _, m := range levels {
		m.response.Apply(&resp.Header, in)
	}
	if resp.Body != nil && len(responseTrailer) > 0 {
		if bodyedit.MayBeReadAhead(req.Info) {
			in = snapshot(req)
			in.Response = &message.Response{Status: resp.Status, Header: resp.Header.Clone(), ContentLength: resp.ContentLength}
		}
		resp.Body = mutateTrailer(resp.Body, responseTrailer, in)
	}
	return resp, nil
}

func mutateTrailer(body message.Body, changes headeredit.Mutations, in format.Input) message.Body {
	return bodyedit.EditTrailer(body, func(trailer *message.Header) {
		if in.Response != nil {
			in.Trailer = trailer
		}
		if trailer.Len() > 0 {
			changes.Apply(trailer, in)
		}
	})
}

// snapshot is what a format string may see of req from another goroutine than the chain's.
func snapshot(req *message.Request) format.Input {
	info := req.Info.Clone()
	head := &message.Request{Method: req.Method, Scheme: req.Scheme, Authority: req.Authority, Path: req.Path, Header: req.Header.Clone(), Info: info}
	// The body may yet be sent somewhere else, as by a redirect.
	head.Header.DropCredentials()
	return format.Input{Request: head, Info: info}
}

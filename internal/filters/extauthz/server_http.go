package extauthz

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_authz/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane/retry"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const (
	removalsHeader = "x-envoy-auth-headers-to-remove"
	// maxAnswerBody is how much of an HTTP server's body is read.
	maxAnswerBody = 4 << 20
)

// httpServer is sent a copy of the request, and allows it with status 200.
type httpServer struct {
	handler                  message.Handler
	timeout                  time.Duration
	authority                string
	pathPrefix, pathOverride string
	// allowed is the older place of allowed_headers.
	allowed   matcher.Strings
	additions headeredit.Edits

	toUpstream, appendedUpstream, toClient, toClientOnSuccess, toMetadata matcher.Strings
}

func compileHTTPServer(ctx extension.Context, cfg *httpv3.HttpService) *httpServer {
	uri, request, response := cfg.GetServerUri(), cfg.GetAuthorizationRequest(), cfg.GetAuthorizationResponse()
	if uri == nil {
		ctx.Fail("no server is given", "set server_uri, with its cluster")
	} else {
		ctx.Clusters.Expect(ctx.Scope.Field("server_uri").Field("cluster"), uri.GetCluster())
	}
	requestAt, responseAt := ctx.Scope.Field("authorization_request"), ctx.Scope.Field("authorization_response")
	s := &httpServer{
		handler:           retry.Around(ctx.Scope.Field("retry_policy"), cfg.GetRetryPolicy(), "5xx", ctx.Clusters.Handler(uri.GetCluster())),
		timeout:           compile.Duration(uri.GetTimeout(), defaultTimeout),
		pathPrefix:        compilePath(ctx.Scope.Field("path_prefix"), cfg.GetPathPrefix()),
		pathOverride:      compilePath(ctx.Scope.Field("path_override"), cfg.GetPathOverride()),
		allowed:           matcher.CompileStrings(requestAt.Field("allowed_headers"), request.GetAllowedHeaders()),
		toUpstream:        matcher.CompileStrings(responseAt.Field("allowed_upstream_headers"), response.GetAllowedUpstreamHeaders()),
		appendedUpstream:  matcher.CompileStrings(responseAt.Field("allowed_upstream_headers_to_append"), response.GetAllowedUpstreamHeadersToAppend()),
		toClient:          matcher.CompileStrings(responseAt.Field("allowed_client_headers"), response.GetAllowedClientHeaders()),
		toClientOnSuccess: matcher.CompileStrings(responseAt.Field("allowed_client_headers_on_success"), response.GetAllowedClientHeadersOnSuccess()),
		toMetadata:        matcher.CompileStrings(responseAt.Field("dynamic_metadata_from_headers"), response.GetDynamicMetadataFromHeaders()),
	}
	s.authority, _ = callout.SplitURI(uri.GetUri())
	if s.pathPrefix != "" && s.pathOverride != "" {
		ctx.Fail("path_prefix and path_override are both set", "keep one of them")
	}
	var options []*corev3.HeaderValueOption
	for _, header := range request.GetHeadersToAdd() {
		options = append(options, &corev3.HeaderValueOption{Header: header, AppendAction: corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD})
	}
	s.additions.Add(requestAt.Field("headers_to_add"), options, headeredit.Advice{
		Reserved: "remove it; path_prefix and path_override set the path", Framing: "remove it",
	})
	return s
}

func compilePath(s compile.Scope, path string) string {
	if path != "" && (path[0] != '/' || strings.ContainsFunc(path, func(r rune) bool { return r <= ' ' || r == 0x7f })) {
		s.Fail("this is not a path", "start it with a slash, and percent-encode spaces and control characters")
	}
	return path
}

func (s *httpServer) check(q *question) *decision {
	ctx, cancel := callout.Within(q.req.Context(), s.timeout)
	defer cancel()
	call := s.newRequest(ctx, q)
	resp, err := s.handler.RoundTrip(call)
	if err != nil {
		return &decision{cause: err}
	}
	defer resp.Close()
	if resp.Status >= 500 || resp.Local {
		return &decision{cause: fmt.Errorf("the answer is HTTP status %d", resp.Status)}
	}
	var body []byte
	if !call.AcceptsTunnel(resp.Status) {
		// The status has decided. A denial whose body is cut short is no failure that might be let through.
		body, _ = io.ReadAll(io.LimitReader(message.BodyReader(resp.Body), maxAnswerBody))
	}
	return s.read(resp, body)
}

func (s *httpServer) newRequest(ctx context.Context, q *question) *message.Request {
	req := q.req
	call := message.NewRequest(ctx, req.Method, req.Authority, s.pathPrefix+req.Path)
	if s.pathOverride != "" {
		call.Path = s.pathOverride
	}
	if call.Authority == "" || q.forwarding.Disallowed.Match(":authority") {
		call.Authority = s.authority
	}
	for _, field := range req.Header.Fields() {
		if field.Secrecy == message.Credential || !s.forwards(q, field.Name) {
			continue
		}
		if q.rawHeaders {
			call.Header.AddField(field)
		} else {
			field.Value = callout.Text(field.Value)
			headeredit.AppendToLine(&call.Header, field)
		}
	}
	call.ContentLength = 0
	if q.body != nil {
		call.Header.Set(partialBodyHeader, strconv.FormatBool(q.body.partial))
		if len(q.body.data) > 0 {
			call.Body, call.ContentLength = message.BytesBody(q.body.data), int64(len(q.body.data))
		}
	}
	call.Header.Set("x-envoy-internal", "true")
	if req.Info.Trace != nil {
		req.Info.Trace.Propagate(&call.Header)
	}
	callout.Show(req, func(in format.Input) { s.additions.Apply(&call.Header, in) })
	return call
}

func (s *httpServer) forwards(q *question, name string) bool {
	if name == partialBodyHeader || codec.IsFramingField(name) || q.forwarding.Disallowed.Match(name) {
		return false
	}
	return name == "authorization" || q.forwarding.Allowed.Match(name) || s.allowed.Match(name)
}

func (s *httpServer) read(resp *message.Response, body []byte) *decision {
	d := &decision{verdict: allowed}
	if resp.Status != 200 {
		d.verdict, d.status, d.body = denied, resp.Status, string(body)
	}
	for _, field := range resp.Header.Fields() {
		name := field.Name
		if name == removalsHeader || codec.IsFramingField(name) {
			continue
		}
		change := func(action mutation.Action) mutation.Change {
			return mutation.Change{Action: action, Name: name, Value: field.Value}
		}
		if s.toMetadata.Match(name) {
			if d.metadata == nil {
				d.metadata = make(map[string]*structpb.Value)
			}
			d.metadata[name] = structpb.NewStringValue(callout.Text(field.Value))
		}
		if d.verdict == denied {
			if s.toClient == nil || s.toClient.Match(name) || name == "www-authenticate" || name == "location" {
				d.headers = append(d.headers, change(mutation.Add))
			}
			continue
		}
		if s.toUpstream.Match(name) {
			d.requestChanges = append(d.requestChanges, change(mutation.Set))
		}
		if s.appendedUpstream.Match(name) {
			d.requestChanges = append(d.requestChanges, change(mutation.Add))
		}
		if s.toClientOnSuccess.Match(name) {
			d.responseChanges = append(d.responseChanges, change(mutation.Add))
		}
	}
	for name := range resp.Header.Tokens(removalsHeader) {
		d.remove(name)
	}
	return d
}

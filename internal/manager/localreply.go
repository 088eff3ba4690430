package manager

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// localReplyRules rewrite the answers that the proxy gives itself.
type localReplyRules struct {
	mappers []replyMapper
	// format is nil if the body is sent as it is.
	format *format.Body
	tokens func() *format.TokenPlaces
}

// replyMapper's status, body and format are zero where it leaves them alone.
type replyMapper struct {
	matches accesslog.Filter
	status  int
	body    *string
	format  *format.Body
	headers headeredit.Edits
}

// compileLocalReplyRules returns nil if cfg is nil.
func compileLocalReplyRules(ctx extension.Context, cfg *hcmv3.LocalReplyConfig) *localReplyRules {
	if cfg == nil {
		return nil
	}
	r := &localReplyRules{tokens: ctx.LogSinks.Tokens}
	if cfg.GetBodyFormat() != nil {
		r.format = format.CompileBody(ctx.Scope.Field("body_format"), cfg.GetBodyFormat())
	}
	for i, mapper := range cfg.GetMappers() {
		r.mappers = append(r.mappers, compileReplyMapper(ctx.Scope.Field("mappers").Index(i), mapper))
	}
	return r
}

func compileReplyMapper(s compile.Scope, cfg *hcmv3.ResponseMapper) replyMapper {
	m := replyMapper{matches: accesslog.CompileFilter(s.Field("filter"), cfg.GetFilter()), status: int(cfg.GetStatusCode().GetValue())}
	if cfg.GetBody() != nil {
		body, _ := compile.DataSource(s.Field("body"), cfg.GetBody())
		m.body = new(string(body))
	}
	if cfg.GetBodyFormatOverride() != nil {
		m.format = format.CompileBody(s.Field("body_format_override"), cfg.GetBodyFormatOverride())
	}
	s = s.Field("headers_to_add")
	for i, option := range cfg.GetHeadersToAdd() {
		headeredit.RefuseEnvironment(s.Index(i).Field("header").Field("value"), option.GetHeader().GetValue(), "the client would see it")
	}
	m.headers.Add(s, cfg.GetHeadersToAdd(), headeredit.Advice{Reserved: "set status_code to change the status", Framing: "remove it"})
	return m
}

// isGRPCReply reports whether resp is a local reply whose status and text are in its headers.
func isGRPCReply(resp *message.Response) bool {
	return resp.Local && resp.Status == 200 && resp.Body == nil && resp.Header.Has("grpc-status")
}

func (r *localReplyRules) apply(req *message.Request, resp *message.Response) {
	if resp.Origin.Status == 0 || req.AcceptsTunnel(resp.Status) && resp.Origin.Status == resp.Status {
		return
	}
	grpc := isGRPCReply(resp)
	if grpc {
		resp.Status = resp.Origin.Status
	}
	// Plain text is only the default, which a mapper's header or a format's type replaces.
	typeBefore := resp.Header.Get("content-type")
	resp.Header.Del("content-type")

	in := format.Input{Request: req, Response: resp, Info: req.Info, Tokens: r.tokens(), LocalReplyBody: resp.Origin.Text}
	in.BodyMayQuote = req.Info.Details != "direct_response"
	layout := r.format
	if i := slices.IndexFunc(r.mappers, func(m replyMapper) bool { return m.matches(in) }); i >= 0 {
		m := &r.mappers[i]
		if m.body != nil {
			in.LocalReplyBody, in.BodyMayQuote = *m.body, false
		}
		m.headers.Apply(&resp.Header, in)
		layout = cmp.Or(m.format, layout)
		// Success would tell the client that its tunnel is open.
		if m.status != 0 && (grpc || !req.AcceptsTunnel(m.status)) {
			resp.Status = m.status
		}
	}
	text, contentType := in.LocalReplyBody, "text/plain"
	if layout != nil {
		text, contentType = string(layout.Append(nil, in)), layout.ContentType()
	}

	if grpc {
		if strings.HasSuffix(contentType, "json") {
			text = strings.TrimSuffix(text, "\n")
		}
		rewriteGRPCReply(resp, text)
		resp.Header.Set("content-type", typeBefore)
		return
	}
	if text != resp.Origin.Text {
		replaceBody(req, resp, text)
	} else if typeBefore != "text/plain" && (typeBefore != "" || text == "") {
		contentType = typeBefore
	}
	if contentType != "" && resp.ContentLength != 0 && !resp.Header.Has("content-type") {
		resp.Header.Add("content-type", contentType)
	}
}

// rewriteGRPCReply takes resp with its HTTP status, and gives it gRPC's form again.
func rewriteGRPCReply(resp *message.Response, text string) {
	// A code that was chosen for the reply stands. One that only followed the status goes on following it.
	if resp.Header.Get("grpc-status") == strconv.Itoa(message.GRPCStatusFor(resp.Origin.Status)) {
		resp.Header.Set("grpc-status", strconv.Itoa(message.GRPCStatusFor(resp.Status)))
	}
	resp.Status = 200
	resp.Header.Del("grpc-message")
	if text != "" {
		resp.Header.Add("grpc-message", message.EncodeGRPCMessage(text))
	}
}

func replaceBody(req *message.Request, resp *message.Response, text string) {
	if resp.Body != nil {
		resp.Body.Close()
	}
	resp.Header.Del("content-encoding") // A filter may have compressed the old body.
	resp.Body, resp.ContentLength = nil, int64(len(text))
	if text != "" && req.Method != "HEAD" {
		resp.Body = message.BytesBody([]byte(text))
	}
}

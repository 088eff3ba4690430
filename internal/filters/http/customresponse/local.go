package customresponse

import (
	"cmp"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	localv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/custom_response/local_response_policy/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

type localPolicy struct {
	// status is zero to keep the response's.
	status  int
	body    string
	hasBody bool
	// format may be nil.
	format      *format.Body
	headers     headeredit.Edits
	details     string
	keepDetails bool
}

func compileLocal(s compile.Scope, cfg *localv3.LocalResponsePolicy) *localPolicy {
	p := &localPolicy{
		status:      int(cfg.GetStatusCode().GetValue()),
		hasBody:     cfg.GetBody() != nil,
		details:     strings.Join(strings.Fields(cfg.GetResponseCodeDetails()), "_"),
		keepDetails: cfg.GetPreserveResponseCodeDetails(),
	}
	if p.hasBody {
		body, _ := compile.DataSource(s.Field("body"), cfg.GetBody())
		p.body = string(body)
	}
	if cfg.GetBodyFormat() != nil {
		p.format = format.CompileBody(s.Field("body_format"), withContentType(cfg.GetBodyFormat(), cfg.GetResponseHeadersToAdd()))
	}
	p.headers.Add(s.Field("response_headers_to_add"), cfg.GetResponseHeadersToAdd(), advice)
	return p
}

// withContentType has values escaped for the type that the client is told, even if a header gives it.
func withContentType(cfg *corev3.SubstitutionFormatString, headers []*corev3.HeaderValueOption) *corev3.SubstitutionFormatString {
	cfg = proto.CloneOf(cfg)
	for _, option := range headers {
		if strings.EqualFold(option.GetHeader().GetKey(), "content-type") && option.GetAppendAction() != corev3.HeaderValueOption_OVERWRITE_IF_EXISTS {
			cfg.ContentType = option.GetHeader().GetValue()
		}
	}
	return cfg
}

// replace closes the original. As in Envoy, none of its headers is kept.
func (p *localPolicy) replace(req *message.Request, original *message.Response) *message.Response {
	defer original.Close()
	in := format.Input{Request: req, Response: original, Info: req.Info, LocalReplyBody: p.body}
	body, details := p.body, p.details
	if p.format != nil {
		if !p.hasBody {
			in.LocalReplyBody, in.BodyMayQuote = original.Origin.Text, req.Info.Details != "direct_response"
		}
		body = string(p.format.Append(nil, in))
	}
	if p.keepDetails {
		details = req.Info.Details
	}
	resp := message.LocalReply(req, cmp.Or(p.status, finalStatus(original.Status)), body, details)
	req.Info.State = markReplaced(req.Info.State)

	contentType, typed := resp.Header.Lookup("content-type")
	if p.format != nil && !req.IsGRPC() {
		contentType = p.format.ContentType()
	}
	resp.Header.Del("content-type")
	p.headers.Apply(&resp.Header, in)
	if typed && (req.IsGRPC() || !resp.Header.Has("content-type")) {
		resp.Header.Set("content-type", contentType)
	}
	return resp
}

// finalStatus keeps a replacement from claiming that the protocol has switched.
func finalStatus(status int) int {
	if status < 200 {
		return 500
	}
	return status
}

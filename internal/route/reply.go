package route

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Reply is a direct response or a redirect.
type Reply struct {
	status int
	body   string
	// bodyFormat, if not nil, makes the body that is sent out of the one above.
	bodyFormat *format.Body
	redirect   bool
	location   location
}

// IsRedirect tells a redirect from a direct response.
func (r *Reply) IsRedirect() bool { return r.redirect }

// Respond returns the local reply to req, or false if req would make its location invalid.
func (r *Reply) Respond(req *message.Request) (*message.Response, bool) {
	var url string
	// Envoy gives a direct response with such a status the request's own URL.
	if req.Path != "" && (r.status == 201 || r.status/100 == 3) {
		var ok bool
		if url, ok = r.location.build(req); !ok {
			return nil, false
		}
	}
	body := r.body
	if r.bodyFormat != nil {
		head := message.Response{Status: r.status}
		body = string(r.bodyFormat.Append(nil, format.Input{Request: req, Response: &head, Info: req.Info, LocalReplyBody: body}))
	}
	resp := message.LocalReply(req, r.status, body, "direct_response")
	if r.bodyFormat != nil && body != "" && !req.IsGRPC() {
		resp.Header.Set("content-type", r.bodyFormat.ContentType())
	}
	if url != "" {
		resp.Header.Add("location", url)
	}
	return resp, true
}

// location holds the parts of a request's URL that a redirect replaces. The others are empty.
type location struct {
	scheme, host string
	// port includes its colon.
	port, path  string
	rewritePath rewrite
	stripQuery  bool
}

func (l *location) build(req *message.Request) (url string, ok bool) {
	scheme := cmp.Or(l.scheme, Scheme(req))
	host := l.host
	if host == "" {
		host = l.requestHost(req, scheme)
	}
	target, ok := l.target(req)
	if !ok || host == "" || !httpguts.ValidHostHeader(host) || !isPathText(target) {
		return "", false
	}
	return scheme + "://" + host + l.port + target, true
}

// requestHost drops a port that is replaced, or that was only the old scheme's default.
func (l *location) requestHost(req *message.Request, scheme string) string {
	host, port := splitPort(req.Authority)
	old := req.Header.Get("x-forwarded-proto")
	wasDefault := (old == "http" && port == ":80") || (old == "https" && port == ":443")
	if l.port != "" || (wasDefault && scheme != old) {
		return host
	}
	return req.Authority
}

func (l *location) target(req *message.Request) (target string, ok bool) {
	switch {
	case l.path != "":
		target = l.path
	case l.rewritePath != nil:
		if target, ok = l.rewritePath(req); !ok {
			return "", false
		}
	default:
		target, _ = req.SplitPath()
	}
	// A query in path_redirect stands in for the request's own.
	if !l.stripQuery && !strings.Contains(l.path, "?") {
		target += rawQuery(req)
	}
	// Without the slash, the client's text would run on from the host name.
	if !strings.HasPrefix(target, "/") {
		target = "/" + target
	}
	return target, true
}

// Scheme returns "http" or "https": the request's own, else the forwarded one, else the connection's.
func Scheme(req *message.Request) string {
	if req.Scheme == "http" || req.Scheme == "https" {
		return req.Scheme
	}
	if forwarded := req.Header.Get("x-forwarded-proto"); forwarded == "http" || forwarded == "https" {
		return forwarded
	}
	if req.Info.Conn != nil && req.Info.Conn.TLS != nil {
		return "https"
	}
	return "http"
}

var schemeSyntax = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*$`)

// CompileLocation compiles a RedirectAction that stands outside a route table. The function
// returns where it sends a request, or false if that would be no valid URL.
func CompileLocation(s compile.Scope, cfg *routev3.RedirectAction) func(*message.Request) (url string, ok bool) {
	return compileRedirect(s, cfg, nil).location.build
}

func compileRedirect(s compile.Scope, cfg *routev3.RedirectAction, match *routev3.RouteMatch) *Reply {
	l := location{
		scheme:      cfg.GetSchemeRedirect(),
		host:        cfg.GetHostRedirect(),
		path:        cfg.GetPathRedirect(),
		rewritePath: compilePathRewrite(s, cfg, match),
		stripQuery:  cfg.GetStripQuery(),
	}
	if cfg.GetHttpsRedirect() {
		l.scheme = "https"
	}
	if l.scheme != "" && !schemeSyntax.MatchString(l.scheme) {
		s.Field("scheme_redirect").Failf(`write it as in https, without "://"`, "%q is not a valid scheme", l.scheme)
	}
	checkHost(s.Field("host_redirect"), l.host)
	checkPathText(s.Field("path_redirect"), l.path)
	if port := cfg.GetPortRedirect(); port > 65535 {
		s.Field("port_redirect").Failf("use a port from 1 to 65535", "%d is not a port", port)
	} else if port > 0 {
		l.port = ":" + strconv.Itoa(int(port))
	}
	return &Reply{status: redirectStatus(cfg.GetResponseCode()), redirect: true, location: l}
}

func redirectStatus(code routev3.RedirectAction_RedirectResponseCode) int {
	switch code {
	case routev3.RedirectAction_FOUND:
		return 302
	case routev3.RedirectAction_SEE_OTHER:
		return 303
	case routev3.RedirectAction_TEMPORARY_REDIRECT:
		return 307
	case routev3.RedirectAction_PERMANENT_REDIRECT:
		return 308
	}
	return 301
}

func compileDirectResponse(s compile.Scope, cfg *routev3.DirectResponseAction, maxBody uint32) *Reply {
	reply := &Reply{status: int(cfg.GetStatus())}
	if cfg.GetBody() != nil {
		body, _ := compile.DataSource(s.Field("body"), cfg.GetBody())
		if int64(len(body)) > int64(maxBody) {
			s.Field("body").Failf("shorten it, or raise the route configuration's max_direct_response_body_size_bytes",
				"the body has %d bytes, and the limit is %d", len(body), maxBody)
		}
		reply.body = string(body)
	}
	if cfg.GetBodyFormat() != nil {
		reply.bodyFormat = format.CompileBody(s.Field("body_format"), cfg.GetBodyFormat())
	}
	return reply
}

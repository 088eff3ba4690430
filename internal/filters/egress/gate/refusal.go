package gate

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/message"
)

// errorKind is one of RFC 9209's types of proxy error.
type errorKind string

const denied errorKind = "http_request_denied"

// refusal is why a request got no answer from its upstream. What a client chose is quoted in its texts.
type refusal struct {
	status int
	reason audit.Reason
	kind   errorKind
	// allowed is true if the configuration let the request through.
	allowed bool
	// cause is a clause and advice a sentence, each on one line.
	cause, advice string
	// yaml is the edit that advice speaks of, if any.
	yaml string
}

// fix returns YAML.
func (r *refusal) fix() string {
	if r.yaml == "" && r.advice != "" {
		return "# " + r.advice + "\n"
	}
	return r.yaml
}

// reply has its prose in comments, so that all of it can be pasted.
func (r *refusal) reply(req *message.Request) *message.Response {
	verb := "refused"
	if r.allowed {
		verb = "could not forward"
	}
	cause := printable(r.cause)
	body := fmt.Sprintf("# Sendling %s this request: %s.\n# %s\n%s", verb, cause, printable(r.advice), r.yaml)
	resp := message.LocalReply(req, r.status, body, cmp.Or(req.Info.Details, "egress_"+string(r.reason)))
	resp.Header.Add("x-content-type-options", "nosniff")
	// Most clients show no body after a refused CONNECT.
	resp.Header.Add("proxy-status", fmt.Sprintf("sendling; error=%s; details=%q", r.kind, string(r.reason)+": "+cause))
	if r.status == 407 {
		resp.Header.Add("proxy-authenticate", `Basic realm="sendling"`)
	}
	return resp
}

func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, text)
}

// quote returns text on one line of ASCII, as a YAML string of bounded length.
func quote(text string) string {
	const maxQuoted = 600
	return strconv.QuoteToASCII(clip(text, maxQuoted))
}

// quoteHost leaves out a user and password.
func quoteHost(authority string) string {
	return quote(authority[strings.LastIndexByte(authority, '@')+1:])
}

func clip(text string, limit int) string {
	if len(text) > limit {
		return text[:limit] + "..."
	}
	return text
}

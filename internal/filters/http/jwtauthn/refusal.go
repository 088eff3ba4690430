package jwtauthn

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

const maxRealmPath = 256

func (f *filter) refuseRoute(req *message.Request, reason string) *message.Response {
	return f.refuse(req, 403, "Failed JWT authentication: "+reason, reason)
}

func (f *filter) refuseToken(req *message.Request, why status) *message.Response {
	code := 401
	if why == statusAudienceNotAllowed {
		code = 403
	}
	resp := f.refuse(req, code, why.String(), why.String())
	if !f.terseFailures {
		challenge := "Bearer realm=" + quote(f.realm(req))
		if why != statusMissing {
			challenge += `, error="invalid_token"`
		}
		resp.Header.Add("www-authenticate", challenge)
	}
	return resp
}

func (f *filter) refuse(req *message.Request, code int, body, reason string) *message.Response {
	if f.terseFailures {
		body = ""
	}
	// Log readers split lines at white space.
	return message.LocalReply(req, code, body, "jwt_authn_access_denied{"+strings.Join(strings.Fields(reason), "_")+"}")
}

// realm is the request's URI without its tokens, since responses get logged and cached.
func (f *filter) realm(req *message.Request) string {
	if req.Path == "" {
		return ""
	}
	path := withoutParams(req.Path, func(name string) bool { return slices.Contains(f.tokenParams, name) })
	return cmp.Or(req.Scheme, "http") + "://" + req.Authority + path[:min(len(path), maxRealmPath)]
}

// quote makes an HTTP quoted string of a URI.
func quote(uri string) string {
	quoted := append(make([]byte, 0, len(uri)+2), '"')
	for _, c := range []byte(uri) {
		switch {
		case c < ' ' || c > '~':
			quoted = fmt.Appendf(quoted, "%%%02X", c)
		case c == '"' || c == '\\':
			quoted = append(quoted, '\\', c)
		default:
			quoted = append(quoted, c)
		}
	}
	return string(append(quoted, '"'))
}

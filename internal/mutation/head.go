package mutation

import (
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/message"
)

// Head is what changes are made to: a request's head, a response's, or trailers.
type Head struct {
	Header *message.Header
	// At most one of these is set, and takes the pseudo-headers.
	request  *message.Request
	response *message.Response
	// MayChangeMethod lifts the rules from :method, for a server that replaces the whole request.
	MayChangeMethod bool
}

// OfRequest returns the head of req.
func OfRequest(req *message.Request) Head { return Head{Header: &req.Header, request: req} }

// OfResponse returns the head of resp.
func OfResponse(resp *message.Response) Head { return Head{Header: &resp.Header, response: resp} }

// apply reports false if the change would leave no valid message.
func (h Head) apply(c Change) bool {
	switch {
	case c.Name != "host" && c.Name[0] != ':':
		applyToHeader(h.Header, c)
		return true
	case c.Action == SetIfAbsent:
		return true
	case c.Action != Set && c.Action != SetIfPresent:
		return false
	case h.request != nil:
		return setInRequest(h.request, c.Name, c.Value)
	case h.response != nil && c.Name == ":status":
		return setStatus(h.response, c.Value)
	}
	return false
}

func setInRequest(req *message.Request, name, value string) bool {
	switch name {
	case "host", ":authority":
		if value == "" || !httpguts.ValidHostHeader(value) {
			return false
		}
		if !strings.EqualFold(value, req.Authority) {
			// The authority may choose the destination, and credentials were injected for the old one.
			req.Header.DropCredentials()
			req.AddSecrets = nil
		}
		req.Authority = value
	case ":path":
		if req.Method == "CONNECT" || !strings.HasPrefix(value, "/") || strings.ContainsAny(value, " \t#") {
			return false
		}
		req.Path = value
	case ":method":
		// The client's side has settled whether this is a tunnel.
		if value != req.Method && (req.IsTunnel() || value == "CONNECT" || !httpguts.ValidHeaderFieldName(value)) {
			return false
		}
		req.Method = value
	case ":scheme":
		if value = strings.ToLower(value); value != "http" && value != "https" {
			return false
		}
		req.Scheme = value
	default:
		return false
	}
	return true
}

func setStatus(resp *message.Response, value string) bool {
	status, err := strconv.Atoi(value)
	if err != nil || status < 200 || status > 599 {
		return false
	}
	resp.Status = status
	return true
}

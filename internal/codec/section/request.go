package section

import (
	"cmp"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// FillRequest gives req as much as is valid, and checks the section as a request's. ended says
// that no body follows.
func (s *Section) FillRequest(req *message.Request, ended, allowExtendedConnect bool) Fault {
	req.Method, req.Scheme, req.Authority, req.Path = s.method, strings.ToLower(s.scheme), cmp.Or(s.authority, s.host), s.path
	s.CopyFields(&req.Header)

	const ordinary = hasMethod | hasScheme | hasPath
	var complete bool
	switch {
	case s.fault != NoFault:
		return s.fault
	case s.method != "CONNECT":
		complete = s.present&^hasAuthority == ordinary
	case s.protocol == "":
		complete = s.present == hasMethod|hasAuthority
	default:
		complete = allowExtendedConnect && s.present == ordinary|hasAuthority|hasProtocol
	}
	switch {
	case !complete, s.path == "*" && s.method != "OPTIONS":
		return BadPseudoHeader
	case s.hasHost && s.authority != "" && !strings.EqualFold(s.host, s.authority):
		return BadHost
	case ended && s.contentLength > 0:
		return BadContentLength
	}
	return NoFault
}

// AdoptUpgrade turns req, if it is an extended CONNECT, into an upgrade in HTTP/1.1's form.
// addedKey says that the WebSocket key is ours, so the answer to it is not for the client.
func (s *Section) AdoptUpgrade(req *message.Request) (addedKey bool) {
	if s.protocol == "" {
		return false
	}
	req.Method, req.Upgrade = "GET", s.protocol
	AddUpgradeFields(&req.Header, s.protocol)
	if addedKey = isWebSocket(s.protocol) && !req.Header.Has(WebSocketKey); addedKey {
		req.Header.Add(WebSocketKey, newWebSocketKey())
	}
	return addedKey
}

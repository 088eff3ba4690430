package http2

import (
	"crypto/rand"
	"crypto/sha1"
	"encoding/base64"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// A WebSocket's handshake needs these in HTTP/1.1 (RFC 6455), and not in HTTP/2 (RFC 8441).
const (
	websocketKey    = "sec-websocket-key"
	websocketAccept = "sec-websocket-accept"
)

func isWebSocket(protocol string) bool { return strings.EqualFold(protocol, "websocket") }

// addUpgradeFields gives a message the fields that it would have had in HTTP/1.1.
func addUpgradeFields(h *message.Header, protocol string) {
	h.Add("connection", "upgrade")
	h.Add("upgrade", protocol)
}

func newWebSocketKey() string {
	var nonce [16]byte
	_, _ = rand.Read(nonce[:])
	return base64.StdEncoding.EncodeToString(nonce[:])
}

func websocketAcceptFor(key string) string {
	sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return base64.StdEncoding.EncodeToString(sum[:])
}

// hasNoContent reports whether a response has no body, whatever length it declares.
func hasNoContent(method string, status int) bool {
	return method == "HEAD" || status == 204 || status == 304
}

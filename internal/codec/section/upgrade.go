package section

import (
	"crypto/rand"
	"crypto/sha1"
	"encoding/base64"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// A WebSocket's handshake needs these in HTTP/1.1 (RFC 6455), and not in HTTP/2 or HTTP/3 (RFC 8441).
const (
	WebSocketKey    = "sec-websocket-key"
	WebSocketAccept = "sec-websocket-accept"
)

func isWebSocket(protocol string) bool { return strings.EqualFold(protocol, "websocket") }

// AddUpgradeFields gives a message the fields that it would have had in HTTP/1.1.
func AddUpgradeFields(h *message.Header, protocol string) {
	h.Add("connection", "upgrade")
	h.Add("upgrade", protocol)
}

func newWebSocketKey() string {
	var nonce [16]byte
	_, _ = rand.Read(nonce[:])
	return base64.StdEncoding.EncodeToString(nonce[:])
}

// AnswerWebSocketKey adds the proof that an HTTP/1.1 client expects, to a response that accepts req's upgrade.
func AnswerWebSocketKey(req *message.Request, resp *message.Response) {
	if key, keyed := req.Header.Lookup(WebSocketKey); keyed && isWebSocket(req.Upgrade) && !resp.Header.Has(WebSocketAccept) {
		sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
		resp.Header.Add(WebSocketAccept, base64.StdEncoding.EncodeToString(sum[:]))
	}
}

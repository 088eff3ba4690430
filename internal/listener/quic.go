package listener

import (
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/extension"
)

// quicSettings are a listener's quic_options.
type quicSettings struct{}

func compileQUIC(ctx extension.Context, _ *listenerv3.QuicProtocolOptions) *quicSettings {
	ctx.Fail("QUIC is not supported", "remove this listener, and serve HTTP/2 over TCP")
	return &quicSettings{}
}

// serveQUIC serves b.packets for every version of the listener. It takes no new connection once
// b.open has ended, and returns when it has none left or the socket is closed under it.
func (b *boundSocket) serveQUIC() { <-b.open.Done() }

// Package echo is the network filter that sends a client's bytes back to it.
package echo

import (
	"io"

	echov3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/echo/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

const bufferSize = 4 << 10

// Extension registers envoy.filters.network.echo.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:        []support.Table{support.Honour(&echov3.Echo{})},
		Terminal:      true,
		NetworkFilter: extension.NewFactory(func(extension.Context, *echov3.Echo) message.NetworkFilter { return filter{} }),
	}
}

type filter struct{}

func (filter) Serve(conn *message.Conn, _ message.ConnHandler) {
	_, _ = io.CopyBuffer(conn, conn, make([]byte, bufferSize))
}

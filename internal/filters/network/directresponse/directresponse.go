// Package directresponse is the network filter that writes fixed bytes and closes.
package directresponse

import (
	"io"
	"time"

	directv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/direct_response/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
)

const (
	writeTimeout = time.Minute
	// linger is how long the client's bytes are discarded. Closing with some unread would
	// reset the connection, and could lose the response.
	linger = time.Second
)

// Extension registers envoy.filters.network.direct_response.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:        []support.Table{support.Honour(&directv3.Config{}, "response")},
		Terminal:      true,
		NetworkFilter: extension.NewFactory(build),
	}
}

type response []byte

func build(ctx extension.Context, cfg *directv3.Config) message.NetworkFilter {
	var data response
	if cfg.GetResponse() != nil {
		data, _ = compile.DataSource(ctx.Scope.Field("response"), cfg.GetResponse())
	}
	return data
}

func (r response) Serve(conn *message.Conn, _ message.ConnHandler) {
	conn.Outcome = &message.Info{Details: "direct_response"}
	_ = conn.SetWriteDeadline(time.Now().Add(writeTimeout))
	if _, err := conn.Write(r); err != nil || socket.CloseWrite(conn.Conn) != nil {
		return
	}
	_ = conn.SetReadDeadline(time.Now().Add(linger))
	_, _ = io.Copy(io.Discard, conn)
}

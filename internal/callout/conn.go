package callout

import (
	"maps"
	"net"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// OfConn returns a request without a head, through which format strings see conn.
func OfConn(conn *message.Conn) *message.Request {
	info := &message.Info{Start: time.Now(), Conn: conn, Metadata: conn.Metadata, State: conn.State}
	if tcp, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		info.ClientIP = tcp.AddrPort().Addr().Unmap()
	}
	return &message.Request{Info: info}
}

// SetConnMetadata replaces a namespace in a copy, since connections may share the metadata that they were handed.
func SetConnMetadata(conn *message.Conn, namespace string, fields *structpb.Struct) {
	metadata := map[string]*structpb.Struct{}
	maps.Copy(metadata, conn.Metadata)
	metadata[namespace] = fields
	conn.Metadata = metadata
}

// Package originaldst is the listener filter that restores the address that a client asked for.
package originaldst

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	originaldstv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/original_dst/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
)

const (
	namespace = "envoy.filters.listener.original_dst"
	localKey  = namespace + ".local_ip"
	remoteKey = namespace + ".remote_ip"
)

// Extension registers envoy.filters.listener.original_dst.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:         []support.Table{support.Honour(&originaldstv3.OriginalDst{})},
		ListenerFilter: extension.NewFactory(build),
	}
}

func build(ctx extension.Context, _ *originaldstv3.OriginalDst) message.ListenerFilter {
	if ctx.InInternalListener {
		return fromHandover{}
	}
	if !socket.CanRedirect {
		ctx.Fail("original_dst works only on Linux, or on an internal listener", "remove it, or run on Linux")
	}
	return fromKernel{}
}

type fromKernel struct{}

func (fromKernel) Inspect(a *message.Arrival) error {
	switch original, err := socket.OriginalDestination(a.Conn.Conn); {
	case err == nil:
		a.Conn.Local = net.TCPAddrFromAddrPort(original)
	case !errors.Is(err, socket.ErrNotRedirected):
		return err
	case a.Diverted:
		a.Conn.Local = net.TCPAddrFromAddrPort(socket.AddrPort(a.Conn.Conn.LocalAddr()))
	}
	return nil
}

// fromHandover closes a connection whose address cannot be read, since going on would
// match it, and judge it, as some other connection.
type fromHandover struct{}

func (fromHandover) Inspect(a *message.Arrival) (err error) {
	conn := a.Conn
	if local, ok := conn.Metadata[namespace].GetFields()["local"]; ok {
		conn.Local, err = parse(local.GetStringValue(), "metadata "+namespace+":local")
	} else if local, ok := conn.State.Lookup(localKey); ok {
		conn.Local, err = parse(local, "filter state "+localKey)
	}
	if remote, ok := conn.State.Lookup(remoteKey); ok && err == nil {
		conn.Remote, err = parse(remote, "filter state "+remoteKey)
	}
	return err
}

// parse does not quote text, which may have come from any header.
func parse(text, source string) (net.Addr, error) {
	address, err := netip.ParseAddrPort(text)
	if err != nil || address.Addr().Zone() != "" {
		return nil, fmt.Errorf("%s is not an IP address and port", source)
	}
	return net.TCPAddrFromAddrPort(address), nil
}

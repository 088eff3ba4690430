package admin

import (
	"net"
	"net/http"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/socket"
)

// Listener is a listener and the addresses that it is bound to, of which it has at least one.
type Listener struct {
	Name  string
	Bound []net.Addr
}

func (h *handler) serveListeners(w http.ResponseWriter, q query) *refusal {
	if refused := q.allowOnly("format"); refused != nil {
		return refused
	}
	var lines []string
	page := &adminv3.Listeners{}
	for _, l := range h.source.Listeners() {
		status := &adminv3.ListenerStatus{Name: l.Name, LocalAddress: addressProto(l.Bound[0])}
		for i, addr := range l.Bound {
			lines = append(lines, l.Name+"::"+addr.String())
			if i > 0 {
				status.AdditionalLocalAddresses = append(status.AdditionalLocalAddresses, addressProto(addr))
			}
		}
		page.ListenerStatuses = append(page.ListenerStatuses, status)
	}
	if q["format"] == "json" {
		return writeJSON(w, page)
	}
	writeLines(w, "", lines)
	return nil
}

func addressProto(addr net.Addr) *corev3.Address {
	if name, ok := addr.(socket.InternalAddr); ok {
		return &corev3.Address{Address: &corev3.Address_EnvoyInternalAddress{EnvoyInternalAddress: &corev3.EnvoyInternalAddress{
			AddressNameSpecifier: &corev3.EnvoyInternalAddress_ServerListenerName{ServerListenerName: string(name)},
		}}}
	}
	if udp, ok := addr.(*net.UDPAddr); ok {
		address := addressProto(net.TCPAddrFromAddrPort(udp.AddrPort()))
		address.GetSocketAddress().Protocol = corev3.SocketAddress_UDP
		return address
	}
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: addr.String()}}}
	}
	return protopart.SocketAddress(tcp.IP.String(), uint32(tcp.Port))
}

package traffic

import (
	"context"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

// connectTimeout leaves a peer time to wait for its own workload and to dial, after our own dial.
const connectTimeout = 30 * time.Second

// connect reaches a destination for our workload.
func (p *passage) connect(ctx context.Context, to target) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	m := p.mesh
	if name := m.standIns.nameAt(to.ip); name != "" {
		to = target{name: name, port: to.port}
	}
	p.record.Target = to.String()
	if peer := m.outsidePeerFor(to); peer != nil {
		// It needs nothing of the control plane.
		self, _ := m.known.Directory.Self()
		p.record.Source = report.PeerOf(self)
		return p.tunnelOutside(ctx, peer, to)
	}
	self, err := m.self(ctx)
	if err != nil {
		return nil, err
	}
	p.record.Source = report.PeerOf(self)
	route, err := m.route(ctx, self, to)
	p.record.SetService(route.Service)
	if route.Service != nil && isHostName(route.Service.Hostname) {
		named := target{name: route.Service.Hostname, port: to.port}
		if peer := m.outsidePeerFor(named); peer != nil {
			return p.tunnelOutside(ctx, peer, named)
		}
	}
	if err != nil {
		return nil, err
	}
	p.record.Destination = report.PeerOf(route.Workload)
	if !route.HBONE {
		return p.passThrough(ctx, route.NextHop)
	}
	return p.tunnel(ctx, m.members, hop{
		address: route.NextHop.String(), authority: route.Authority,
		peer: transport.Target{Identities: route.Identities}, header: p.introduction(self, route.Service),
	})
}

func (m *Mesh) route(ctx context.Context, self *directory.Workload, to target) (directory.Route, error) {
	if to.ip.IsValid() {
		return m.known.Directory.Route(ctx, self, netip.AddrPortFrom(to.ip, to.port))
	}
	return m.known.Directory.RouteHost(ctx, self, to.name, to.port)
}

func (p *passage) passThrough(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
	// A name or a service may have led to an address that must not get plaintext.
	if peer := p.mesh.outsidePeerFor(addressTarget(address)); peer != nil {
		return p.tunnelOutside(ctx, peer, addressTarget(address))
	}
	if isThisHost(address.Addr()) && slices.Contains(p.mesh.ownPorts, address.Port()) {
		return nil, deny("port %d is the proxy's own", address.Port())
	}
	if p.mesh.standIns.covers(address.Addr()) {
		return nil, fmt.Errorf("%v only stands for an outside peer's name; look that up again: %w", address.Addr(), directory.ErrNoEndpoint)
	}
	p.record.NextHop = address.String()
	return p.mesh.dialer.dial(ctx, p.record.NextHop)
}

func isThisHost(ip netip.Addr) bool { return ip.IsLoopback() || ip.IsUnspecified() }

func (p *passage) tunnelOutside(ctx context.Context, peer *outsidePeer, to target) (net.Conn, error) {
	return p.tunnel(ctx, peer.client, hop{address: peer.address, authority: to.String(), peer: peer.peer})
}

func (p *passage) tunnel(ctx context.Context, client *tunnelClient, to hop) (net.Conn, error) {
	p.record.NextHop, p.record.MutualTLS = to.address, true
	p.record.Trace = fmt.Sprintf("00-%016x%016x-%016x-00", rand.Uint64(), rand.Uint64()|1, rand.Uint64()|1)
	to.header.Add("traceparent", p.record.Trace)
	conn, err := client.open(ctx, to)
	if err != nil {
		return nil, err
	}
	chain := conn.TLS.PeerCertificates
	if err := p.mesh.revocations.admit(&p.life, chain); err != nil {
		_ = conn.Close()
		return nil, err
	}
	p.record.Destination.Principal = provenIdentity(chain[0], to.peer.Identities)
	return conn, nil
}

func provenIdentity(leaf *x509.Certificate, accepted []string) string {
	for _, uri := range leaf.URIs {
		if identity := uri.String(); slices.Contains(accepted, identity) {
			return identity
		}
	}
	return ""
}

// introduction is what a peer in the mesh is told for its telemetry. service may be nil.
func (p *passage) introduction(self *directory.Workload, service *directory.Service) (header message.Header) {
	header.Add("baggage", report.Baggage(self))
	var forwarded []string
	if p.client.IsValid() {
		forwarded = append(forwarded, `for="`+p.client.String()+`"`)
	}
	if service != nil && isHostName(strings.TrimPrefix(service.Hostname, "*")) {
		forwarded = append(forwarded, "host="+service.Hostname)
	}
	if forwarded != nil {
		header.Add("forwarded", strings.Join(forwarded, ";"))
	}
	return header
}

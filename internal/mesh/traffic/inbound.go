package traffic

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/policy"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

const (
	// labelTimeout bounds a look-up on demand that serves only telemetry.
	labelTimeout         = 100 * time.Millisecond
	dryRunNoticeInterval = time.Second
	// maxIdentity is the longest SPIFFE ID that the standard asks us to accept.
	maxIdentity = 2048
)

// InboundHBONE is the filter that ends the mesh's tunnels.
type InboundHBONE struct{ Mesh *Mesh }

// RoundTrip implements [message.Filter]. A peer is told the status alone, and our log the reason.
func (f InboundHBONE) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	p := f.Mesh.begin("hbone", req.Info.Conn)
	p.record.Inbound, p.record.Target, p.record.Trace = true, req.Authority, req.Header.Get("traceparent")
	self, err := f.Mesh.self(req.Context())
	var upstream net.Conn
	status := http.StatusServiceUnavailable
	if err == nil {
		upstream, status, err = p.terminate(req, self)
	}
	if err != nil {
		p.fail(err)
		return refusal(req, status, ""), nil
	}
	resp := p.answer(req, upstream)
	if f.Mesh.responseBaggage {
		resp.Header.Add("baggage", report.Baggage(self))
	}
	return resp, nil
}

// terminate makes ztunnel's checks in ztunnel's order, and dials. The status goes with an error.
func (p *passage) terminate(req *message.Request, self *directory.Workload) (upstream net.Conn, status int, err error) {
	ctx, conn, known := req.Context(), req.Info.Conn, p.mesh.known.Directory
	p.record.Destination = report.PeerOf(self)
	identity, err := p.authenticate(conn, self)
	if err != nil {
		return nil, http.StatusUnauthorized, err
	}
	p.describeCaller(ctx, &req.Header, self, identity)
	if !isPlainConnect(req) {
		return nil, http.StatusBadRequest, errNotConnect
	}
	local := socket.AddrPort(conn.LocalAddr()).Addr()
	if !local.IsValid() {
		return nil, http.StatusServiceUnavailable, errors.New("the listener has no IP address at which to dial the workload")
	}
	to, refused := known.Inbound(ctx, self, local, req.Authority)
	if refused != nil {
		return nil, refused.Status, errors.New(refused.Reason)
	}
	if to.Service == nil {
		to.Service = known.ServiceOf(self, to.Address.Port(), forwardedHost(req.Header.Get("forwarded")))
	}
	p.record.SetService(to.Service)
	if err := p.authorize(to.Address, identity); err != nil {
		return nil, http.StatusUnauthorized, err
	}
	if to.ProxyDestination.IsValid() {
		upstream, err = p.dialSandwich(ctx, to, identity)
	} else {
		upstream, err = p.dialWorkload(ctx, to.Address)
	}
	return upstream, http.StatusServiceUnavailable, err
}

// authenticate returns the client's SPIFFE ID.
func (p *passage) authenticate(conn *message.Conn, self *directory.Workload) (string, error) {
	if !conn.PeerVerified {
		return "", &failure{report.TLSFailed, errors.New("the client has no verified certificate; the listener must require one, and not accept it untrusted")}
	}
	chain := conn.TLS.PeerCertificates
	identity := identityIn(chain[0], self.TrustDomain)
	if identity == "" {
		return "", &failure{report.TLSFailed, fmt.Errorf("the client has no SPIFFE ID in the trust domain %s: its URI names are %v", self.TrustDomain, chain[0].URIs)}
	}
	p.record.MutualTLS, p.record.Source.Principal = true, identity
	return identity, p.mesh.revocations.admit(&p.life, chain)
}

func identityIn(leaf *x509.Certificate, trustDomain string) string {
	for _, uri := range leaf.URIs {
		if id, err := spiffeid.FromURI(uri); err == nil && id.TrustDomain().Name() == trustDomain && len(id.String()) <= maxIdentity {
			return id.String()
		}
	}
	return ""
}

// describeCaller goes by the workload at the peer's address if that has the proven identity, and otherwise by baggage.
func (p *passage) describeCaller(ctx context.Context, header *message.Header, self *directory.Workload, identity string) {
	if network, stated := header.Lookup("x-forwarded-network"); !stated || network == self.Network {
		if w := p.sourceWorkload(ctx, self); w != nil && w.Identity == identity {
			p.record.Source = report.PeerOf(w)
			return
		}
	}
	if baggage, found := header.Joined("baggage"); found && p.mesh.responseBaggage {
		p.record.Source = report.ParseBaggage(baggage)
		p.record.Source.Principal = identity
	}
}

func (p *passage) sourceWorkload(ctx context.Context, self *directory.Workload) *directory.Workload {
	if !p.client.IsValid() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, labelTimeout)
	defer cancel()
	return p.mesh.known.Directory.Source(ctx, self, p.client.Addr())
}

func forwardedHost(forwarded string) string {
	for pair := range strings.SplitSeq(forwarded, ";") {
		if key, value, _ := strings.Cut(strings.TrimSpace(pair), "="); strings.EqualFold(key, "host") {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

// authorize also has the passage cut if a later change of policy forbids it.
func (p *passage) authorize(destination netip.AddrPort, identity string) error {
	m := p.mesh
	verdict, unwatch := m.known.Policies.Admit(
		policy.Connection{Source: p.client.Addr(), Destination: destination, Identity: identity},
		func(later policy.Verdict) { p.life.Cancel(deny("no longer allowed: %v", later.Decision)) })
	p.unwatchPolicies = unwatch
	if dryRun := verdict.DryRun; dryRun != (policy.Decision{}) && dryRun.Allowed != verdict.Allowed && m.dryRunNotices.Allow(dryRunNoticeInterval) {
		m.log.Info("a dry-run policy would decide otherwise", "src.addr", p.client, "src.identity", identity, "dst.addr", destination, "decision", dryRun)
	}
	if !verdict.Allowed {
		return deny("%v", verdict.Decision)
	}
	return nil
}

func (p *passage) dialWorkload(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
	// A redirect rule takes a packet for loopback off the wire before the kernel would drop it.
	if p.client.IsValid() && !p.client.Addr().IsLoopback() && isThisHost(address.Addr()) {
		return nil, deny("%v is only for this host", address.Addr())
	}
	p.record.NextHop = address.String()
	return p.mesh.dialer.dialAs(ctx, p.client.Addr(), address)
}

// InboundPlaintext is the filter for redirected connections to the workload.
type InboundPlaintext struct{ Mesh *Mesh }

// Serve implements [message.NetworkFilter].
func (f InboundPlaintext) Serve(conn *message.Conn, _ message.ConnHandler) {
	p := f.Mesh.begin("redirect", conn)
	defer p.endWith(conn)()
	p.record.Inbound = true
	upstream, err := p.admitPlaintext(p.life.Context(), conn)
	if err != nil {
		p.reset(conn, err)
		return
	}
	p.relay(conn, upstream)
}

func (p *passage) admitPlaintext(ctx context.Context, conn *message.Conn) (net.Conn, error) {
	address, err := originalDestination(conn)
	if err != nil {
		return nil, err
	}
	p.record.Target = address.String()
	if slices.Contains(p.mesh.ownPorts, address.Port()) {
		return nil, deny("port %d is the proxy's own", address.Port())
	}
	self, err := p.mesh.self(ctx)
	if err != nil {
		return nil, err
	}
	p.record.Source, p.record.Destination = report.PeerOf(p.sourceWorkload(ctx, self)), report.PeerOf(self)
	// An address proves no identity.
	p.record.Source.Principal = ""
	p.record.SetService(p.mesh.known.Directory.ServiceOf(self, address.Port(), ""))
	if err := p.authorize(address, ""); err != nil {
		return nil, err
	}
	return p.dialWorkload(ctx, address)
}

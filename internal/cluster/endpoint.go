package cluster

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

// endpoint is one upstream server, with its connections.
type endpoint struct {
	cluster  *Cluster
	key      endpointKey
	hostname string
	check    health.Override
	socket   *transportSocket
	// proxy is the parent that its metadata names, if any.
	proxy string
	// tlvs are those of its metadata, for a PROXY header.
	tlvs []message.ProxyTLV
	// alternatives are its additional_addresses.
	alternatives []net.Addr
	// destination is nil outside a dynamic forward proxy cluster.
	destination *destination
	subCluster  atomic.Pointer[subCluster]
	// internal is true for an internal listener, whose connections start with the metadata in passed.
	internal bool
	passed   metadata
	// location changes only in a LOGICAL_DNS or dynamic forward proxy cluster.
	location     atomic.Pointer[location]
	pool         *pool.Pool
	normal, high sender

	// placement is never nil.
	placement atomic.Pointer[placement]

	// monitor is nil without active checks, and record without outlier detection.
	monitor  *health.Monitor
	record   *outlier.Host
	outcomes outcomes
	account  account
	// scale is nil unless the policy goes by load reports, and stopReports unless they are streamed.
	scale       *orca.Scale
	stopReports context.CancelFunc

	// The membership's lock guards the rest.
	standing
	metadata, localityMetadata metadata
	// healthySince is zero until it is healthy, and again while it fails its checks.
	healthySince time.Time
	// reportedWeight is zero unless the policy goes by load reports.
	reportedWeight uint32
	// lingering is true if it is no longer listed, and is kept until it fails a check.
	lingering bool
	// disconnected is true while a failure lasts that has cost it its connections.
	disconnected bool
}

// placement is an endpoint's place in its cluster as requests see it, without the membership's lock.
type placement struct {
	metadata, localityMetadata metadata
	place
	health balancer.Health
	// status is its health as override_host_status names it.
	status corev3.HealthStatus
	// gone is true once it has left the cluster.
	gone bool
}

// location is where an endpoint is: one address, or several to try in turn.
type location struct {
	addresses []net.Addr
	text      string
	// ips are the DNS cache's answer, in a dynamic forward proxy cluster.
	ips []netip.Addr
}

func (c *Cluster) newEndpoint(key endpointKey, t *target, addresses []net.Addr) *endpoint {
	e := &endpoint{cluster: c, key: key, hostname: t.hostname, check: t.check, proxy: t.proxy, tlvs: t.tlvs, alternatives: t.alternatives, socket: c.sockets.choose(t)}
	e.socket.matched.Inc()
	if _, e.internal = addresses[0].(internalAddress); e.internal {
		e.passed = e.socket.passthrough.collect(t.metadata)
	}
	e.moveTo(addresses)
	e.placement.Store(&placement{metadata: t.metadata, localityMetadata: t.localityMetadata, place: t.place})
	e.pool = pool.New(&e.socket.pools, e.dial)
	e.normal, e.high = sender{endpoint: e}, sender{endpoint: e, highPriority: true}
	e.watchHealth()
	c.weighing.watch(e)
	return e
}

// suits reports whether e's connections and checks are those that t asks for.
func (e *endpoint) suits(t *target) bool {
	return e.hostname == t.hostname && e.check == t.check && e.proxy == t.proxy && slices.Equal(e.tlvs, t.tlvs) &&
		sameAddresses(e.alternatives, t.alternatives) && e.socket == e.cluster.sockets.choose(t) &&
		(!e.internal || e.passed.equal(e.socket.passthrough.collect(t.metadata)))
}

// retire lets the requests under way finish, and serves those that have just picked e.
func (e *endpoint) retire() {
	last := *e.placement.Load()
	last.gone = true
	e.placement.Store(&last)
	e.monitor.Stop()
	e.record.Stop()
	if e.stopReports != nil {
		e.stopReports()
	}
	e.pool.Drain()
}

// moveTo affects new connections only.
func (e *endpoint) moveTo(addresses []net.Addr) {
	e.location.Store(&location{addresses: addresses, text: addresses[0].String()})
}

// Load implements the balancer's Host.
func (e *endpoint) Load() int64 { return e.pool.Load() }

func (e *endpoint) dial(ctx context.Context, key pool.Key) (conn net.Conn, http2 bool, err error) {
	to := course{
		proxy:     e.proxy,
		socket:    e.socket,
		addresses: e.location.Load().addresses,
		names:     transport.Target{ServerName: key.ServerName, VerifyName: key.VerifyName, Hostname: e.hostname, ALPN: alpnFor(key.Protocol)},
		handover:  e.handover(key),
		preamble:  key.Preamble,
		races:     len(e.alternatives) > 0,
	}
	to.names.QUIC = key.Protocol == pool.HTTP3
	if e.destination != nil {
		to.races = true
		e.cluster.http.names.pin(&to.names, e.destination.host)
	}
	if key.ALPN != "" {
		to.names.ALPN, to.names.OverrideALPN = strings.Split(key.ALPN, ","), true
	}
	conn, state, err := e.connect(ctx, to)
	if secured, ok := conn.(message.SecuredConn); ok && key.Protocol == pool.Negotiated {
		return pool.WithState(conn, state), secured.ConnectionState().NegotiatedProtocol == "h2", nil
	}
	return pool.WithState(conn, state), key.Protocol == pool.HTTP2 || to.names.QUIC, err
}

// sender is the end of an upstream filter chain. What a filter answers by itself never
// reaches it, and so takes no connection and is not counted.
type sender struct {
	*endpoint
	highPriority bool
}

func (s *sender) RoundTrip(req *message.Request) (*message.Response, error) {
	if limit := s.cluster.http.maxStreamDuration; limit > 0 {
		return s.sendWithin(limit, req)
	}
	return s.send(req)
}

// chooseNames runs after the upstream filters, and so sees the authority that is sent.
func (e *endpoint) chooseNames(key *pool.Key, req *message.Request) error {
	switch names := &e.cluster.http.names; {
	case e.destination == nil:
		return names.fill(key, req)
	case names.sni || names.verify:
		return e.destination.admit(req)
	}
	return nil
}

func (s *sender) send(req *message.Request) (*message.Response, error) {
	c := s.cluster
	key := pool.Key{Protocol: c.http.protocolFor(req), HighPriority: s.highPriority}
	if s.socket.tls != nil {
		if err := s.chooseNames(&key, req); err != nil {
			recordFailure(req.Info, err)
			return nil, err
		}
		if override := req.Info.ALPN; override != nil {
			key.ALPN = c.overriddenALPN(override, key.Protocol)
		}
	}
	if s.socket.secured() {
		s.socket.renewIfRotated(c)
	}
	if s.internal {
		s.describeCaller(&key, req.Info)
	}
	c.breakers.For(s.highPriority).CountRequest()
	if s.socket.header != nil {
		key.Preamble = s.preambleFor(req.Info)
	}
	start := time.Now()
	resp, err := s.pool.RoundTrip(req, key)
	if err != nil {
		recordFailure(req.Info, err)
		s.unanswered(err)
		return nil, err
	}
	took := time.Since(start)
	req.Info.Upstream.Answered = start.Add(took)
	c.stats.countResponse(resp.Status, took)
	s.answered(req, resp)
	return resp, nil
}

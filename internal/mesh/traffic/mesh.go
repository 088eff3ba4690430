// Package traffic carries one workload's connections into and out of an ambient mesh.
// [Mesh] is the bootstrap extension, and its methods give the filters that stand on listeners.
package traffic

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"time"

	meshv1 "github.com/sendling/sendling/api/mesh/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/mesh/follow"
	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel"
	"github.com/sendling/sendling/internal/tunnel/peering"
	"github.com/sendling/sendling/internal/warmup"
)

// selfTimeout is how long a connection waits for the control plane to send our workload.
const selfTimeout = 5 * time.Second

// Mesh is a proxy's membership of a mesh. It is safe for concurrent use.
type Mesh struct {
	known    *follow.Mesh
	log      *slog.Logger
	reporter *report.Reporter
	dialer   *dialer
	tunnels  *tunnel.Pool
	// connections counts those to HBONE peers.
	connections *stats.Counter
	// members dials the mesh's own workloads.
	members     *tunnelClient
	outside     []*outsidePeer
	standIns    *standIns
	revocations *revocations

	ownPorts                            []uint16
	responseBaggage, localhostAppTunnel bool
	dryRunNotices                       logging.Throttle

	// life ends when the proxy is released, and with it the tasks.
	life  context.Context
	tasks tasks.Group
}

// IsFacility implements [extension.Facility].
func (*Mesh) IsFacility() {}

// Compile compiles the bootstrap extension.
func Compile(ctx extension.Context, cfg *meshv1.Mesh) *Mesh {
	s, scope := ctx.Scope, ctx.RootStats.Sub("mesh")
	if _, twice := extension.Find[*Mesh](ctx.Services); twice {
		s.Fail("this extension is configured twice, and shared (per-node) mode is not supported", "run one proxy for each workload")
	}
	ctx.Stats = scope
	pooling := peering.Options(s.Field("pool"), cfg.GetPool())
	pooling.Panics = ctx.Panics
	m := &Mesh{
		log:                s.Log().With("component", "mesh"),
		reporter:           report.New(s.Log().With("component", "access"), scope),
		tunnels:            tunnel.NewPool(pooling),
		connections:        scope.Counter("peer_connections"),
		ownPorts:           compilePorts(s.Field("own_ports"), cfg.GetOwnPorts()),
		responseBaggage:    !cfg.GetDisableResponseBaggage(),
		localhostAppTunnel: !cfg.GetDisableLocalhostAppTunnel(),
	}
	var end context.CancelFunc
	m.life, end = context.WithCancel(context.Background())
	m.dialer = compileDialer(s, cfg, m.log)
	m.follow(ctx, cfg)
	m.compilePeers(ctx, cfg)
	if cfg.GetDns() != nil {
		if cfg.GetOnDemand() {
			s.Field("on_demand").Fail("the DNS proxy needs the whole mesh", "remove on_demand or dns")
		}
		m.compileDNS(ctx.Field("dns"), cfg.GetDns())
	}
	m.tasks.Spawn(m.life, m.reporter.Expire)
	s.OnStart(func() error {
		m.tasks.Start()
		return nil
	})
	s.OnRelease(func() {
		end()
		m.tunnels.Close()
		m.tasks.Close()
	})
	return m
}

func (m *Mesh) follow(ctx extension.Context, cfg *meshv1.Mesh) {
	opts := follow.Options{
		Client: ctx.Discovery, Source: cfg.GetConfigSource(), OnDemand: cfg.GetOnDemand(), Stats: ctx.Stats,
		Directory: directory.Options{
			Self:          compileSelf(ctx.Scope.Field("workload"), cfg.GetWorkload(), cfg.GetNetwork()),
			ClusterDomain: cfg.GetClusterDomain(), OwnPorts: m.ownPorts, Resolve: m.dialer.resolve,
		},
	}
	if port := cfg.GetHbonePort(); port != 0 {
		opts.Directory.HBONEPort = compilePort(ctx.Scope.Field("hbone_port"), port)
	}
	at := ctx.Scope.Field("config_source")
	if contents := cfg.GetContents(); contents != nil {
		at = ctx.Scope.Field("contents")
		data, ok := compile.DataSource(at, contents)
		if !ok {
			data = []byte("{}") // It has been reported, and is not to be called empty as well.
		}
		opts.Static = append([]byte{}, data...)
	}
	m.known = follow.Compile(at, opts)
	for _, gate := range m.known.Gates() {
		ctx.Await(gate)
	}
}

func (m *Mesh) compilePeers(ctx extension.Context, cfg *meshv1.Mesh) {
	s := ctx.Scope
	own := credentials{
		certificate: peering.RequiredSecret(s.Field("certificate"), cfg.GetCertificate(), ctx.Secrets.Certificate),
		trust:       peering.RequiredSecret(s.Field("ca_bundle"), cfg.GetCaBundle(), ctx.Secrets.Trust),
	}
	transport.VetHBONETrust(s.Field("ca_bundle"), own.trust)
	insistOn(m, s, "the mesh's certificate", own.certificate)
	insistOn(m, s, "the mesh's CA bundle", own.trust)
	if cfg.GetCrl() != nil {
		m.revocations = compileRevocations(s.Field("crl"), ctx.Secrets.Trust(s.Field("crl"), cfg.GetCrl()))
		m.tasks.Spawn(m.life, m.revocations.follow)
	}
	m.members = m.newTunnelClient(ctx, own)
	for i, peer := range cfg.GetOutsidePeers() {
		m.outside = append(m.outside, m.compileOutsidePeer(ctx.Field("outside_peers").Index(i), peer, own))
	}
}

// insistOn keeps the proxy unready until a secret is in hand. The secret's own gate gives up after a while.
func insistOn[T secret.Value](m *Mesh, s compile.Scope, subject string, handle *secret.Handle[T]) {
	gate := warmup.NewGate(subject)
	s.Await(gate)
	m.tasks.Spawn(m.life, func(ctx context.Context) {
		for ctx.Err() == nil {
			changed := handle.Changed()
			if _, held := handle.Load(); held {
				gate.Open()
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	})
}

func compileSelf(s compile.Scope, cfg *meshv1.Workload, network string) directory.Self {
	self := directory.Self{
		Namespace: cfg.GetNamespace(), Name: cfg.GetName(), ServiceAccount: cfg.GetServiceAccount(), Node: cfg.GetNode(), Network: network,
	}
	if self.Namespace == "" || self.Name == "" || self.ServiceAccount == "" {
		s.Fail("our workload is not fully named, and shared (per-node) mode is not supported", "give its namespace, name and service_account")
	}
	for i, text := range cfg.GetAddresses() {
		if ip, err := netip.ParseAddr(text); err != nil {
			s.Field("addresses").Index(i).Failf("write one such as 10.0.0.7", "%q is not an IP address", text)
		} else {
			self.Addresses = append(self.Addresses, ip.Unmap())
		}
	}
	return self
}

func compilePorts(s compile.Scope, numbers []uint32) (ports []uint16) {
	for i, number := range numbers {
		ports = append(ports, compilePort(s.Index(i), number))
	}
	return ports
}

func compilePort(s compile.Scope, number uint32) uint16 {
	if number == 0 || number > math.MaxUint16 {
		s.Failf("write a number from 1 to 65535", "%d is not a port", number)
	}
	return uint16(number)
}

// self returns our workload, for which it waits a little.
func (m *Mesh) self(ctx context.Context) (*directory.Workload, error) {
	if self, _ := m.known.Directory.Self(); self != nil {
		return self, nil
	}
	ctx, cancel := context.WithTimeout(ctx, selfTimeout)
	defer cancel()
	self, err := m.known.Directory.AwaitSelf(ctx)
	if err != nil {
		return nil, &failure{report.IdentityError, fmt.Errorf("our own workload is unknown: %w", err)}
	}
	return self, nil
}

// Dump returns what is known of the mesh, as JSON in the shape of ztunnel's /config_dump.
func (m *Mesh) Dump() ([]byte, error) { return json.Marshal(m.known.Dump()) }

// Package metadataexchange is Istio's TCP metadata exchange, for listeners and for clusters. Two
// proxies that agree on it by ALPN each start their half of a connection by naming their workload.
package metadataexchange

import (
	"log/slog"
	"time"

	"google.golang.org/protobuf/proto"
	exchangepb "istio.io/api/envoy/config/filter/network/metadata_exchange"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/istiopb"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/istio/workloads"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// patience is how long a peer has to take our prefix, and a client to send its own.
const patience = 15 * time.Second

// Extension registers the filter under Istio's type.
func Extension() extension.Extension {
	return register(support.Honour(&exchangepb.MetadataExchange{}, "protocol", "enable_discovery"),
		func(ctx extension.Context, cfg *exchangepb.MetadataExchange) *filter {
			return build(ctx, &istiopb.LabelledMetadataExchange{Protocol: cfg.GetProtocol(), EnableDiscovery: cfg.GetEnableDiscovery()})
		})
}

// Labelled registers it under the type that a configuration with additional_labels is decoded as.
func Labelled() extension.Extension {
	return register(support.Honour(&istiopb.LabelledMetadataExchange{}, "protocol", "enable_discovery", "additional_labels"), build)
}

func register[Config proto.Message](table support.Table, build func(extension.Context, Config) *filter) extension.Extension {
	return extension.Extension{
		Tables: []support.Table{table},
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, cfg Config) message.NetworkFilter {
			return build(ctx, cfg)
		}),
		UpstreamNetworkFilter: extension.NewFactory(func(ctx extension.Context, cfg Config) extension.UpstreamNetworkFilter {
			return build(ctx, cfg)
		}),
	}
}

type filter struct {
	protocol  string
	labels    []string
	discovers bool
	services  *extension.Services
	log       *slog.Logger
	// prefix is made on first use: istiod gives every cluster this filter, and few of them need it.
	prefix func() []byte

	negotiated, notNegotiated, noMagic, unreadable, added *stats.Counter
}

func build(ctx extension.Context, cfg *istiopb.LabelledMetadataExchange) *filter {
	if cfg.GetProtocol() == "" {
		ctx.Field("protocol").Fail("no protocol is given", "write istio-peer-exchange")
	}
	scope := ctx.RootStats.Sub("metadata_exchange")
	return &filter{
		protocol: cfg.GetProtocol(), labels: cfg.GetAdditionalLabels(), discovers: cfg.GetEnableDiscovery(),
		services: ctx.Services, log: ctx.Log(), prefix: lazyPrefix(ctx.Node, cfg.GetAdditionalLabels()),
		negotiated: scope.Counter("alpn_protocol_found"), notNegotiated: scope.Counter("alpn_protocol_not_found"),
		noMagic: scope.Counter("initial_header_not_found"), unreadable: scope.Counter("header_not_found"),
		added: scope.Counter("metadata_added"),
	}
}

// workloads may return nil. It looks each time, since static clusters are compiled before the bootstrap's extensions.
func (f *filter) workloads() (index *workloads.Index) {
	if f.discovers {
		index, _ = extension.Find[*workloads.Index](f.services)
	}
	return index
}

// Serve has the exchange over before any later filter runs. An Istio client that has nothing
// to send yet sends its prefix on seeing ours, so a server that speaks first is not held up.
func (f *filter) Serve(conn *message.Conn, next message.ConnHandler) {
	var client peer.Text
	if conn.TLS != nil && conn.TLS.NegotiatedProtocol == f.protocol {
		var err error
		if client, err = f.exchangeWithClient(conn); err != nil {
			f.log.Debug("Istio's metadata exchange failed", "peer", conn.RemoteAddr(), "error", err)
			socket.Reset(conn.Conn)
			return
		}
	} else {
		f.notNegotiated.Inc()
	}
	if index := f.workloads(); index != nil && client == "" {
		client = f.counted(index.Client(conn.RemoteAddr()))
		conn.WatchUpstream(func(info *message.Info, _ message.Header) {
			upstream := index.Endpoint(info.Upstream.Host, info.Upstream.HostMetadata)
			info.State = upstream.Record(info.State, peer.UpstreamKey, message.NotShared)
		})
	}
	conn.State = client.Record(conn.State, peer.DownstreamKey, message.NotShared)
	next.Serve(conn)
}

func (f *filter) exchangeWithClient(conn *message.Conn) (peer.Text, error) {
	f.send(conn.Conn)
	in := &socket.Peeker{Conn: conn.Conn}
	// Whatever makes a deadline fail makes the read fail too, with a better error.
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	client, err := f.receive(in)
	_ = conn.SetReadDeadline(time.Time{})
	conn.Conn = in.Rest()
	return client, err
}

// counted counts a peer that was found among the workloads, as Istio does.
func (f *filter) counted(discovered peer.Text) peer.Text {
	if discovered != "" {
		f.added.Inc()
	}
	return discovered
}

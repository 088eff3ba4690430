package extauthz

import (
	"log/slog"
	"maps"
	"time"

	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/ext_authz/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const networkNamespace = "envoy.filters.network.ext_authz"

type networkFilter struct {
	server     *grpcServer
	peers      peers
	namespaces []string
	// enabledBy is nil if every connection is checked.
	enabledBy        matcher.Metadata
	failOpen, shadow bool
	log              *slog.Logger

	byVerdict                           [allowed + 1]*stats.Counter
	total, disabled, failedOpen, closed *stats.Counter
	active                              *stats.Gauge
}

func compileNetworkFilter(ctx extension.Context, cfg *networkv3.ExtAuthz) message.NetworkFilter {
	if cfg.GetGrpcService() == nil {
		ctx.Fail("no server is given", "set grpc_service")
		return nil
	}
	scope := ctx.HoldStats(ctx.RootStats.Sub("ext_authz").Labelled("envoy_ext_authz_prefix", cfg.GetStatPrefix()))
	f := &networkFilter{
		server:     compileGRPCServer(ctx.Field("grpc_service"), cfg.GetGrpcService()),
		peers:      compilePeers(ctx.Node, cfg),
		namespaces: cfg.GetMetadataContextNamespaces(),
		failOpen:   cfg.GetFailureModeAllow(),
		shadow:     cfg.GetShadowMode(),
		log:        ctx.Log().With("component", "ext_authz"),
		byVerdict:  [...]*stats.Counter{failed: scope.Counter("error"), denied: scope.Counter("denied"), allowed: scope.Counter("ok")},
		total:      scope.Counter("total"),
		disabled:   scope.Counter("disabled"),
		failedOpen: scope.Counter("failure_mode_allowed"),
		closed:     scope.Counter("cx_closed"),
		active:     scope.Gauge("active"),
	}
	if by := cfg.GetFilterEnabledMetadata(); by != nil {
		f.enabledBy = matcher.CompileMetadata(ctx.Scope.Field("filter_enabled_metadata"), by)
	}
	return f
}

// Serve asks at once, where Envoy waits for the client's first byte. A client that is
// denied therefore never hears from a server that speaks first.
func (f *networkFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	if f.enabledBy != nil && !f.enabledBy(conn.Metadata) {
		f.disabled.Inc()
		next.Serve(conn)
		return
	}
	d := f.check(conn)
	switch {
	case f.shadow:
		conn.State = conn.State.With(message.StateEntry{Key: networkNamespace, Value: d.shadow(0)})
	case d.verdict == allowed:
	case d.verdict == failed && f.failOpen:
		f.failedOpen.Inc()
	default:
		f.closed.Inc()
		f.log.Debug("connection refused", "peer", conn.RemoteAddr(), "result", d.verdict, "error", d.cause)
		return
	}
	next.Serve(conn)
}

func (f *networkFilter) check(conn *message.Conn) *decision {
	attributes := f.peers.describe(conn)
	attributes.Destination.Service = callout.Text(conn.ServerName)
	attributes.MetadataContext = callout.Metadata(f.namespaces, conn.Metadata)

	f.total.Inc()
	f.active.Add(1)
	start := time.Now()
	d := f.server.ask(f.server.conn.Context(conn.Closing, callout.OfConn(conn), nil), attributes)
	f.active.Add(-1)
	f.byVerdict[d.verdict].Inc()

	fields := map[string]*structpb.Value{}
	maps.Copy(fields, conn.Metadata[networkNamespace].GetFields())
	maps.Copy(fields, d.metadata)
	if d.verdict == allowed {
		fields[durationKey] = structpb.NewNumberValue(float64(time.Since(start).Milliseconds()))
	}
	if len(fields) > 0 {
		callout.SetConnMetadata(conn, networkNamespace, &structpb.Struct{Fields: fields})
	}
	return d
}

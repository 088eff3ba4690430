package listener

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	originaldstv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/original_dst/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultInspectionTimeout = 15 * time.Second

// inspection is a listener's listener filters.
type inspection struct {
	filters []listenerFilter
	// timeout is zero for none.
	timeout           time.Duration
	continueOnTimeout bool
	// handsOff is use_original_dst.
	handsOff bool

	log                      *slog.Logger
	panics                   *panics.Reporter
	active                   *stats.Gauge
	timedOut, hungUp, failed *stats.Counter
}

type listenerFilter struct {
	message.ListenerFilter
	// disabled is nil for a filter that always runs.
	disabled portPredicate
}

// compileInspection returns nil if there are no listener filters.
func compileInspection(ctx extension.Context, cfg *listenerv3.Listener, log *slog.Logger) *inspection {
	var filters []listenerFilter
	for i, filter := range cfg.GetListenerFilters() {
		at := ctx.Field("listener_filters").Index(i)
		filters = append(filters, listenerFilter{
			ctx.Registry.CompileListenerFilter(at.Field("typed_config"), filter.GetTypedConfig()),
			compilePredicate(at.Scope.Field("filter_disabled"), filter.GetFilterDisabled()),
		})
	}
	restores := cfg.GetUseOriginalDst().GetValue()
	if restores {
		implied := ctx.Registry.CompileListenerFilter(ctx.Field("use_original_dst"), compile.Pack(&originaldstv3.OriginalDst{}))
		filters = append(filters, listenerFilter{ListenerFilter: implied})
	}
	if len(filters) == 0 {
		return nil
	}
	return &inspection{
		filters:           filters,
		timeout:           compile.Duration(cfg.GetListenerFiltersTimeout(), defaultInspectionTimeout),
		continueOnTimeout: cfg.GetContinueOnListenerFiltersTimeout(),
		handsOff:          restores && !ctx.InInternalListener,
		log:               log,
		panics:            ctx.Panics,
		active:            ctx.Stats.Gauge("downstream_pre_cx_active"),
		timedOut:          ctx.Stats.Counter("downstream_pre_cx_timeout"),
		hungUp:            ctx.Stats.Counter("downstream_listener_filter_remote_close"),
		failed:            ctx.Stats.Counter("downstream_listener_filter_error"),
	}
}

// portPredicate is a compiled filter_disabled, which is asked about the destination port.
type portPredicate func(port int32) bool

func compilePredicate(s compile.Scope, cfg *listenerv3.ListenerFilterChainMatchPredicate) portPredicate {
	compileSet := func(s compile.Scope, set *listenerv3.ListenerFilterChainMatchPredicate_MatchSet) (rules []portPredicate) {
		for i, rule := range set.GetRules() {
			rules = append(rules, compilePredicate(s.Field("rules").Index(i), rule))
		}
		return rules
	}
	switch rule := cfg.GetRule().(type) {
	case *listenerv3.ListenerFilterChainMatchPredicate_AnyMatch:
		return func(int32) bool { return true }
	case *listenerv3.ListenerFilterChainMatchPredicate_NotMatch:
		inner := compilePredicate(s.Field("not_match"), rule.NotMatch)
		return func(port int32) bool { return !inner(port) }
	case *listenerv3.ListenerFilterChainMatchPredicate_OrMatch:
		rules := compileSet(s.Field("or_match"), rule.OrMatch)
		return func(port int32) bool {
			return slices.ContainsFunc(rules, func(p portPredicate) bool { return p(port) })
		}
	case *listenerv3.ListenerFilterChainMatchPredicate_AndMatch:
		rules := compileSet(s.Field("and_match"), rule.AndMatch)
		return func(port int32) bool {
			return !slices.ContainsFunc(rules, func(p portPredicate) bool { return !p(port) })
		}
	case *listenerv3.ListenerFilterChainMatchPredicate_DestinationPortRange:
		start, end := rule.DestinationPortRange.GetStart(), rule.DestinationPortRange.GetEnd()
		if start >= end {
			s.Field("destination_port_range").Warn("the range holds no port, since its end is not part of it")
		}
		// Zero stands for an address that has no port.
		return func(port int32) bool { return port != 0 && start <= port && port < end }
	}
	return nil
}

// run reports whether the connection may go on. It closes the connection if ctx ends first.
func (in *inspection) run(ctx context.Context, a *message.Arrival) (ok bool) {
	in.active.Add(1)
	defer in.active.Add(-1)
	raw := a.Conn.Conn
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	defer func() { ok = stop() && ok }()
	defer in.panics.Recover(nil)
	if in.timeout > 0 {
		_ = raw.SetReadDeadline(time.Now().Add(in.timeout))
		defer func() { _ = raw.SetReadDeadline(time.Time{}) }()
	}

	var late bool
	for _, filter := range in.filters {
		if filter.disabled != nil && filter.disabled(int32(socket.AddrPort(a.Conn.LocalAddr()).Port())) {
			continue
		}
		err := filter.Inspect(a)
		switch {
		case err == nil:
			continue
		case errors.Is(err, os.ErrDeadlineExceeded):
			if !late {
				in.timedOut.Inc()
			}
			// The remaining filters cannot wait either, but one may need no bytes.
			if late = true; in.continueOnTimeout {
				continue
			}
		case errors.Is(err, io.EOF):
			in.hungUp.Inc()
		case ctx.Err() == nil:
			in.failed.Inc()
		}
		in.log.Debug("closing a connection that did not get past the listener filters", "peer", a.Conn.RemoteAddr(), "error", err)
		return false
	}
	return true
}

// inspectAndServe runs a connection for which the socket's listener has listener filters.
func (b *boundSocket) inspectAndServe(conn *message.Conn) {
	peeker := &socket.Peeker{Conn: conn.Conn}
	c, consumed := b.admit(message.Arrival{Conn: conn, Peek: peeker.Peek, Diverted: b.isDiverted(conn), Transport: message.TransportRaw}, true)
	if c == nil {
		_ = conn.Close()
		return
	}
	peeker.Discard(consumed)
	conn.Conn = peeker.Rest()
	c.serve(conn)
}

// admit runs the listener filters, and returns the chain that the connection has entered, or nil,
// and how many bytes the filters took off its start.
func (b *boundSocket) admit(arrived message.Arrival, mayHandOff bool) (entered *chain, consumed int) {
	a, untouched := arrived, *arrived.Conn
	var inspectedBy *settings
	for {
		l := b.target.Load()
		if l == nil {
			return nil, 0
		}
		in := l.settings.inspection
		// An update may come while the filters wait. Unless it changed only chains, the new filters start afresh.
		if inspectedBy == nil || inspectedBy != l.settings && !proto.Equal(inspectedBy.config, l.settings.config) {
			a, *a.Conn, inspectedBy = arrived, untouched, l.settings
			if start := time.Now(); in != nil && !in.run(b.held, &a) {
				l.settings.logConnection(a.Conn, start, 0)
				return nil, 0
			}
			continue
		}
		if mayHandOff && in != nil && in.handsOff && a.Conn.Local != nil {
			if other := b.manager.socketFor(socket.AddrPort(a.Conn.Local)); other != nil && other != b {
				return other.admit(a, false)
			}
		}
		if c := l.chainFor(&a); c == nil || c.enter() {
			return c, a.Consumed
		}
	}
}

func (b *boundSocket) isDiverted(conn net.Conn) bool {
	bound, reached := socket.AddrPort(b.socket.Addr()), socket.AddrPort(conn.LocalAddr())
	return reached.Port() != bound.Port() || !bound.Addr().IsUnspecified() && reached.Addr() != bound.Addr()
}

// socketFor returns the socket in service that has a destination as its address, or else its port on every address.
func (m *Manager) socketFor(destination netip.AddrPort) *boundSocket {
	wildcard := netip.IPv6Unspecified()
	if destination.Addr().Is4() {
		wildcard = netip.IPv4Unspecified()
	}
	for _, ip := range []netip.Addr{destination.Addr(), wildcard, netip.IPv6Unspecified()} {
		b := m.find(netip.AddrPortFrom(ip, destination.Port()).String())
		if b == nil || b.target.Load() == nil || b.open.Err() != nil {
			continue
		}
		if !destination.Addr().Is4() || b.address.network != "tcp6" {
			return b
		}
	}
	return nil
}

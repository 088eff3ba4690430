package rbac

import (
	"log/slog"
	"maps"
	"time"

	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
)

const networkNamespace = "envoy.filters.network.rbac"

type networkFilter struct {
	enforced, shadow           *rbac.Engine
	enforcedTally, shadowTally tally
	shadowKeys                 verdictKeys
	delay                      time.Duration
	log                        *slog.Logger
}

func compileNetworkFilter(ctx extension.Context, cfg *networkv3.RBAC) message.NetworkFilter {
	scope := ctx.HoldStats(below(ctx.RootStats, cfg.GetStatPrefix()))
	enforced, shadow := compileEngines(ctx, cfg, rbac.Connections)
	switch at := ctx.Scope.Field("enforcement_type"); {
	case cfg.GetEnforcementType() != networkv3.RBAC_CONTINUOUS:
	case enforced.ReadsRuntime():
		at.Fail("a connection is judged only once, so it would stay open when the matcher's runtime key changes", "remove this field, or the runtime_key")
	default:
		at.Warn("a connection is judged only once, so list this filter after those whose metadata or filter state it reads")
	}
	return &networkFilter{
		enforced:      enforced,
		shadow:        shadow,
		enforcedTally: newTally(scope, "", ""),
		shadowTally:   newTally(scope, cfg.GetShadowRulesStatPrefix(), "shadow_"),
		shadowKeys:    shadowKeys(cfg.GetShadowRulesStatPrefix()),
		delay:         compile.Duration(cfg.GetDelayDeny(), 0),
		log:           ctx.Log().With("component", "rbac"),
	}
}

// Serve judges at once, where Envoy waits for the client's first byte. A client that is
// denied therefore never hears from a server that speaks first.
func (f *networkFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	set := func(namespace, key string, value *structpb.Value) { setMetadata(conn, namespace, key, value) }
	if f.shadow != nil {
		verdict := f.shadow.JudgeConnection(conn)
		f.shadowTally.count(verdict, false)
		f.shadowKeys.record(verdict, networkNamespace, set)
	}
	if f.enforced != nil {
		verdict := f.enforced.JudgeConnection(conn)
		f.enforcedTally.count(verdict, false)
		if !verdict.Allowed {
			f.deny(conn, verdict)
			return
		}
		if f.enforced.Logs() {
			set(hintNamespace, hintKey, structpb.NewBoolValue(verdict.Logged))
		}
	}
	next.Serve(conn)
}

func (f *networkFilter) deny(conn *message.Conn, verdict rbac.Verdict) {
	f.log.Debug("connection denied", "peer", conn.RemoteAddr(), "details", verdict.Details())
	if f.delay > 0 {
		select {
		case <-time.After(f.delay):
		case <-conn.Draining.Done():
		case <-conn.Closing.Done():
		}
	}
}

// setMetadata copies what it changes, since connections may share what they were handed.
func setMetadata(conn *message.Conn, namespace, key string, value *structpb.Value) {
	fields := map[string]*structpb.Value{}
	maps.Copy(fields, conn.Metadata[namespace].GetFields())
	fields[key] = value
	metadata := map[string]*structpb.Struct{}
	maps.Copy(metadata, conn.Metadata)
	metadata[namespace] = &structpb.Struct{Fields: fields}
	conn.Metadata = metadata
}

package rbac

import (
	"cmp"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
)

// rules are the filter's own policies, or a route's in their place.
type rules struct {
	enforced, shadow *rbac.Engine
	// A route that gives no prefix has zero keys, and takes the filter's.
	enforcedKeys, shadowKeys verdictKeys
	countByPolicy            bool
}

func (*rules) IsFilterConfig() {}

func compileRules(ctx extension.Context, cfg *httpv3.RBAC) *rules {
	enforced, shadow := compileEngines(ctx, cfg, rbac.Requests)
	return &rules{
		enforced:      enforced,
		shadow:        shadow,
		enforcedKeys:  enforcedKeys(cfg.GetRulesStatPrefix()),
		shadowKeys:    shadowKeys(cfg.GetShadowRulesStatPrefix()),
		countByPolicy: cfg.GetTrackPerRuleStats(),
	}
}

func compileRouteRules(ctx extension.Context, cfg *httpv3.RBACPerRoute) message.FilterConfig {
	r := compileRules(ctx.Field("rbac"), cfg.GetRbac())
	if cfg.GetRbac().GetRulesStatPrefix() == "" {
		r.enforcedKeys = verdictKeys{}
	}
	if cfg.GetRbac().GetShadowRulesStatPrefix() == "" {
		r.shadowKeys = verdictKeys{}
	}
	return r
}

type httpFilter struct {
	name             string
	own              *rules
	enforced, shadow tally
}

func compileHTTPFilter(ctx extension.Context, cfg *httpv3.RBAC) message.Filter {
	return &httpFilter{
		name:     ctx.FilterName,
		own:      compileRules(ctx, cfg),
		enforced: newTally(ctx.Stats, cfg.GetRulesStatPrefix(), ""),
		shadow:   newTally(ctx.Stats, cfg.GetShadowRulesStatPrefix(), "shadow_"),
	}
}

// RoundTrip refuses a request that the policies deny.
func (f *httpFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	r, info := extension.PerRoute(req, f.name, f.own), req.Info
	if r.shadow != nil {
		verdict := r.shadow.JudgeRequest(req)
		f.shadow.count(verdict, r.countByPolicy)
		cmp.Or(r.shadowKeys, f.own.shadowKeys).record(verdict, rbac.HTTPNamespace, info.SetMetadata)
	}
	if r.enforced == nil {
		return next.RoundTrip(req)
	}
	verdict := r.enforced.JudgeRequest(req)
	f.enforced.count(verdict, r.countByPolicy)
	cmp.Or(r.enforcedKeys, f.own.enforcedKeys).record(verdict, rbac.HTTPNamespace, info.SetMetadata)
	if r.enforced.Logs() {
		info.SetMetadata(hintNamespace, hintKey, structpb.NewBoolValue(verdict.Logged))
	}
	if verdict.Allowed {
		return next.RoundTrip(req)
	}
	if verdict.Override != nil {
		verdict.Override.Record(info)
	}
	return message.LocalReply(req, 403, "RBAC: access denied", verdict.Details()), nil
}

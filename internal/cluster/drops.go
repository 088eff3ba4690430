package cluster

import (
	"math/rand/v2"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// drops are an assignment's drop_overloads.
type drops struct {
	// Each category takes its share of what those before it have left.
	categories []dropCategory
	// limit is the percentage beyond which no share counts.
	limit runtimekeys.UintValue
}

type dropCategory struct {
	name  string
	share float64
}

// compileDrops returns nil if list is empty.
func compileDrops(s compile.Scope, list []*endpointv3.ClusterLoadAssignment_Policy_DropOverload) *drops {
	if len(list) == 0 {
		return nil
	}
	d := &drops{limit: runtimekeys.Uint(s, "load_balancing_policy.drop_overload_limit", 100)}
	for i, cfg := range list {
		share := float64(cfg.GetDropPercentage().GetNumerator()) / float64(runtimekeys.Denominator(cfg.GetDropPercentage()))
		if share > 1 {
			s.Index(i).Field("drop_percentage").Fail("it is more than all requests", "lower the numerator")
		}
		d.categories = append(d.categories, dropCategory{cfg.GetCategory(), share})
	}
	return d
}

// shed decides whether a request is dropped, and if so returns the flag that it has set. Retries never are.
func (c *Cluster) shed(info *message.Info) message.Flags {
	d := c.members.drops.Load()
	if d == nil || info.Upstream.Attempts > 0 {
		return 0
	}
	for _, category := range d.categories {
		share := min(category.share, float64(d.limit.Load())/100)
		if rand.Float64() >= share {
			continue
		}
		flag := message.DropOverload
		if share == 1 {
			flag = message.UnconditionalDropOverload
		}
		info.Flags |= flag
		info.Upstream = message.UpstreamInfo{Cluster: c.name, ClusterMetadata: c.metadata}
		c.stats.scope.Counter("upstream_rq_drop_overload").Inc()
		c.stats.countStatus(503)
		c.ledger.countDrop(category.name)
		return flag
	}
	return 0
}

func dropReply(req *message.Request, flag message.Flags, quiet bool) *message.Response {
	text, details, header := "drop overload", "drop_overload", "x-envoy-drop-overload"
	if flag == message.UnconditionalDropOverload {
		text, details, header = "unconditional drop overload", "unconditional_drop_overload", "x-envoy-unconditional-drop-overload"
	}
	resp := message.LocalReply(req, 503, text, details)
	if !quiet {
		resp.Header.Add(header, "true")
	}
	return resp
}

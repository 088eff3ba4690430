package route

import (
	"math"
	"slices"
	"strconv"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/hashpolicy"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// weightedEntries shares a route's requests between clusters.
type weightedEntries struct {
	entries []*Entry
	weights runtimekeys.UintsValue
	dice    dice
	// nowhere answers 404, as Envoy does, while the runtime makes the weights add up to nothing or to too much.
	nowhere *Entry
	// header, if not empty, may carry the number to pick by, so that several proxies agree.
	header string
	// hashPolicies give that number instead, under use_hash_policy.
	hashPolicies hashpolicy.Policies
}

func (w *weightedEntries) pick(req *message.Request) *Entry {
	weights := w.weights.Load()
	total, usable := sumWeights(weights)
	if !usable {
		return w.nowhere
	}
	point, i := w.number(req)%total, 0
	for ; point >= weights[i]; i++ {
		point -= weights[i]
	}
	return w.entries[i]
}

func sumWeights(weights []uint64) (total uint64, usable bool) {
	for _, weight := range weights {
		total += min(weight, math.MaxUint32+1)
	}
	return total, total > 0 && total <= math.MaxUint32
}

func (w *weightedEntries) number(req *message.Request) uint64 {
	if w.header != "" {
		if text, found := req.Lookup(w.header); found {
			if n, err := strconv.ParseUint(text, 10, 64); err == nil {
				return n
			}
		}
	}
	if hash, ok, _ := w.hashPolicies.Hash(req); ok {
		return hash
	}
	return w.dice.roll(req)
}

// weighted makes an entry for each cluster out of the route's.
func (c *compiler) weighted(ctx extension.Context, cfg *routev3.WeightedCluster, route *Entry) *weightedEntries {
	w := &weightedEntries{dice: c.matchOptions.dice, header: matcher.LowerASCII(cfg.GetHeaderName())}
	if cfg.GetUseHashPolicy().GetValue() {
		w.hashPolicies = route.forwarding.hashPolicies
	}
	var keys []string
	var weights []uint64
	for i, cluster := range cfg.GetClusters() {
		if prefix := cfg.GetRuntimeKeyPrefix(); prefix != "" {
			keys = append(keys, prefix+"."+cluster.GetName())
		}
		weights = append(weights, uint64(cluster.GetWeight().GetValue()))
		w.entries = append(w.entries, c.weightedEntry(ctx.Field("clusters").Index(i), cluster, *route))
	}
	if len(keys) > 0 {
		w.nowhere = new(*route)
		w.nowhere.forwarding, w.nowhere.reply = nil, &Reply{status: 404}
	}
	w.weights = runtimekeys.Uints(ctx.Scope, keys, weights)
	if total, usable := sumWeights(weights); !usable {
		ctx.Field("clusters").Failf("make their sum at least 1 and at most 4294967295", "the weights add up to %d", total)
	}
	return w
}

func (c *compiler) weightedEntry(ctx extension.Context, cfg *routev3.WeightedCluster_ClusterWeight, entry Entry) *Entry {
	if (cfg.GetName() == "") == (cfg.GetClusterHeader() == "") {
		ctx.Fail("the cluster must be named in exactly one way", "set either name or cluster_header")
	}
	if cfg.GetWeight() == nil {
		ctx.Fail("no weight is given", "set weight, which may be 0")
	}
	checkHost(ctx.Scope.Field("host_rewrite_literal"), cfg.GetHostRewriteLiteral())
	forwarding := *entry.forwarding
	c.setCluster(ctx.Field("name"), &forwarding, cfg.GetName(), cfg.GetClusterHeader())
	forwarding.weightedHost = cfg.GetHostRewriteLiteral()
	forwarding.subset = Subset(forwarding.subset, cfg.GetMetadataMatch())

	// Envoy applies these edits first, whatever most_specific_header_mutations_wins says.
	request, response := compileLevelEdits(ctx.Scope, cfg)
	forwarding.requestEdits = slices.Concat(request, forwarding.requestEdits)
	entry.responseEdits = slices.Concat(response, entry.responseEdits)
	entry.filters = c.filterSettings(ctx.Field("typed_per_filter_config"), cfg.GetTypedPerFilterConfig(), entry.filters)
	entry.forwarding = &forwarding
	return &entry
}

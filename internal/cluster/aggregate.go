package cluster

import (
	"iter"
	"slices"
	"sync/atomic"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	aggregatev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/aggregate/v3"
	compositev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/composite/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/compile"
)

// aggregate is a cluster of clusters. It chooses one, which then picks and reaches the endpoint in its own way.
type aggregate struct {
	cluster *Cluster
	names   []string
	// byAttempt is true for a composite cluster, which gives each attempt the next cluster
	// instead of going by their health.
	byAttempt bool
	// plan is made by the first request that finds it out of date.
	plan atomic.Pointer[lineup]
}

// lineup has the priority levels of all the clusters in one row.
type lineup struct {
	// parts are the clusters' balancers at the time, with nil for one that was missing.
	parts  []*balancer.Balancer[*endpoint]
	levels []level
	whole  *balancer.Balancer[*endpoint]
}

type level struct {
	cluster  string
	priority uint32
}

func isAggregate(cfg *clusterv3.Cluster) bool {
	typed := cfg.GetClusterType().GetTypedConfig()
	return typed.MessageIs((*aggregatev3.ClusterConfig)(nil)) || typed.MessageIs((*compositev3.ClusterConfig)(nil))
}

func (c *Cluster) compileAggregate(s compile.Scope, cfg *clusterv3.Cluster) {
	at, typed := s.Field("cluster_type").Field("typed_config"), cfg.GetClusterType().GetTypedConfig()
	a := &aggregate{cluster: c, byAttempt: typed.MessageIs(&compositev3.ClusterConfig{})}
	if a.byAttempt {
		composite := new(compositev3.ClusterConfig)
		compile.Unpack(at, typed, composite)
		for _, entry := range composite.GetClusters() {
			a.names = append(a.names, entry.GetName())
		}
	} else {
		plain := new(aggregatev3.ClusterConfig)
		compile.Unpack(at, typed, plain)
		a.names = plain.GetClusters()
	}
	for i, name := range a.names {
		switch entry, member := at.Field("clusters").Index(i), c.manager.inService(name); {
		case name == c.name:
			entry.Fail("the cluster lists itself", "remove this entry")
		case member != nil && !member.listsEndpoints():
			entry.Failf("list only STATIC, DNS and EDS clusters", "cluster %q has no endpoints of its own", name)
		default:
			c.manager.Expect(entry, name)
		}
	}

	const delegated = "each of the listed clusters has its own endpoints, and its own way to reach them"
	fields := cfg.ProtoReflect()
	for _, name := range []protoreflect.Name{"load_assignment", "eds_cluster_config", "health_checks", "outlier_detection",
		"transport_socket", "transport_socket_matches", "upstream_bind_config", "filters"} {
		if fields.Has(fields.Descriptor().Fields().ByName(name)) {
			s.Field(string(name)).Fail(delegated, "move it to them")
		}
	}
	if c.http.filters != nil {
		s.Field("typed_extension_protocol_options").Key(httpOptionsKey).Field("http_filters").Fail(delegated, "move the filters to them")
	}
	if c.http.hashPolicies != nil {
		s.Field("typed_extension_protocol_options").Key(httpOptionsKey).Field("hash_policy").Fail(delegated, "move it to them, or to the route")
	}
	c.aggregate = a
	c.members.assign(emptyAssignment())
}

func (c *Cluster) listsEndpoints() bool { return c.aggregate == nil && c.onDemand == nil }

// member returns nil unless the named cluster is in service and has endpoints to offer.
func (a *aggregate) member(name string) *Cluster {
	if c := a.cluster.manager.inService(name); c != nil && c.listsEndpoints() {
		return c
	}
	return nil
}

// members yields nothing if a is nil.
func (a *aggregate) members() iter.Seq[*Cluster] {
	return func(yield func(*Cluster) bool) {
		for i := 0; a != nil && i < len(a.names); i++ {
			if c := a.member(a.names[i]); c != nil && !yield(c) {
				return
			}
		}
	}
}

func (a *aggregate) choose(ch *choice) *endpoint {
	if a.byAttempt {
		for _, name := range a.names[min(ch.info.Upstream.Attempts-1, len(a.names)):] {
			if c := a.member(name); c != nil {
				if e := c.balance(ch); e != nil {
					return e
				}
			}
		}
		return nil
	}
	plan := a.current()
	var spent []uint32
	if ch.avoid != nil && ch.avoid.PrioritiesEvery > 0 {
		tried := make([]uint32, len(ch.tried))
		for i, host := range ch.tried {
			tried[i] = uint32(slices.Index(plan.levels, level{host.Cluster, host.Priority}))
		}
		spent = plan.whole.Spent(tried, ch.avoid.PrioritiesEvery)
	}
	// This endpoint only stands for its cluster.
	sample, _, ok := plan.whole.PickFor(&balancer.Request{Avoid: spent})
	if !ok {
		return nil
	}
	for i, l := range plan.levels {
		if l.cluster == sample.cluster.name && slices.Contains(spent, uint32(i)) {
			ch.Avoid = append(ch.Avoid, l.priority)
		}
	}
	return sample.cluster.balance(ch)
}

func (a *aggregate) part(name string) *balancer.Balancer[*endpoint] {
	if c := a.member(name); c != nil {
		return c.members.balancer.Load()
	}
	return nil
}

func (a *aggregate) current() *lineup {
	plan := a.plan.Load()
	if plan == nil || !slices.EqualFunc(a.names, plan.parts, func(name string, part *balancer.Balancer[*endpoint]) bool { return a.part(name) == part }) {
		plan = a.lineUp()
		a.plan.Store(plan)
	}
	return plan
}

func (a *aggregate) lineUp() *lineup {
	plan := new(lineup)
	var all []balancer.Member[*endpoint]
	for _, name := range a.names {
		part := a.part(name)
		if plan.parts = append(plan.parts, part); part == nil {
			continue
		}
		var priorities []uint32
		for _, m := range part.Members() {
			priorities = append(priorities, m.Priority)
		}
		slices.Sort(priorities)
		priorities = slices.Compact(priorities)
		failover := part.Failover()
		for _, m := range part.Members() {
			m.Priority, m.Failover = uint32(len(plan.levels)+slices.Index(priorities, m.Priority)), &failover
			all = append(all, m)
		}
		for _, priority := range priorities {
			plan.levels = append(plan.levels, level{name, priority})
		}
	}
	options := balancer.DefaultOptions()
	options.PanicThreshold = a.cluster.members.options.PanicThreshold
	plan.whole = balancer.New(options, all)
	return plan
}

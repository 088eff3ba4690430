package ratelimit

import (
	"math"
	"strconv"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// maxHits is the most that a format string may make one request count for.
const maxHits = 1e9

// Rules is a compiled list of rate_limits. Each rule makes at most one descriptor of a request.
type Rules []rule

type rule struct {
	cfg     *routev3.RateLimit
	enabled runtimekeys.FractionValue
	actions []action
	// hits is nil unless a format string gives the number.
	hits *format.Template
}

// Descriptor is what a request is counted under.
type Descriptor struct {
	*commonv3.RateLimitDescriptor
	headers routev3.RateLimit_XRateLimitOption
}

// ShowsQuota reports whether the client is told of this descriptor's quota, given what the filter says.
func (d Descriptor) ShowsQuota(byDefault bool) bool {
	return d.headers == routev3.RateLimit_DRAFT_VERSION_03 || (byDefault && d.headers != routev3.RateLimit_OFF)
}

// Subject is a request, as one filter has it described.
type Subject struct {
	format.Input
	Clusters extension.Clusters
	// SourceCluster is the node's cluster, and Cluster the route's.
	SourceCluster, Cluster string
	Stage                  uint32
	// Done picks the rules that apply once the exchange is over, in place of the others.
	Done bool
}

// CompileRules compiles the rate_limits of a route or a virtual host. s is the list's position.
func CompileRules(s compile.Scope, list []*routev3.RateLimit) (rules Rules) {
	for i, cfg := range list {
		rules = append(rules, compileRule(s.Index(i), cfg))
	}
	return rules
}

// CompileOwnRules is [CompileRules] for a filter's own configuration, whose rules are all for it.
func CompileOwnRules(s compile.Scope, list []*routev3.RateLimit) Rules {
	for i, cfg := range list {
		if cfg.GetStage() != nil || cfg.GetDisableKey() != "" {
			s.Index(i).Fail("stage and disable_key apply only in a route's or a virtual host's rate_limits", "remove them")
		}
	}
	return CompileRules(s, list)
}

func compileRule(s compile.Scope, cfg *routev3.RateLimit) rule {
	var switchKey string
	if key := cfg.GetDisableKey(); key != "" {
		switchKey = "ratelimit." + key + ".http_filter_enabled"
	}
	r := rule{cfg: cfg, enabled: runtimekeys.FractionOr(s, nil, switchKey, 100)}
	for i, a := range cfg.GetActions() {
		r.actions = append(r.actions, compileAction(s.Field("actions").Index(i), a))
		if a.GetMetadata().GetSource() == routev3.RateLimit_Action_MetaData_CLUSTER_LOCALITY_ENTRY && !cfg.GetApplyOnStreamDone() {
			s.Field("actions").Index(i).Field("metadata").Field("source").
				Fail("no endpoint has been chosen when this rule applies", "set the rule's apply_on_stream_done")
		}
	}
	switch hits := cfg.GetHitsAddend(); {
	case hits == nil:
	case (hits.GetNumber() == nil) == (hits.GetFormat() == ""):
		s.Field("hits_addend").Fail("it needs just one of number and format", "set the one, and remove the other")
	case hits.GetFormat() != "":
		r.hits = format.Compile(s.Field("hits_addend").Field("format"), hits.GetFormat())
	}
	return r
}

// Describe appends the descriptors that the rules make of a request.
func (rules Rules) Describe(descriptors []Descriptor, subject Subject) []Descriptor {
	for _, r := range rules {
		if r.cfg.GetStage().GetValue() != subject.Stage || r.cfg.GetApplyOnStreamDone() != subject.Done || !r.enabled.Draw() {
			continue
		}
		if descriptor, ok := r.describe(subject); ok {
			descriptors = append(descriptors, Descriptor{descriptor, r.cfg.GetXRatelimitOption()})
		}
	}
	return descriptors
}

func (r *rule) describe(subject Subject) (*commonv3.RateLimitDescriptor, bool) {
	descriptor := &commonv3.RateLimitDescriptor{
		HitsAddend:     r.cfg.GetHitsAddend().GetNumber(),
		IsNegativeHits: r.cfg.GetHitsAddend().GetIsNegativeHits(),
		Limit:          override(r.cfg.GetLimit(), subject.Info.Metadata),
	}
	for _, a := range r.actions {
		if value, found := a.value(subject); found {
			descriptor.Entries = append(descriptor.Entries, &commonv3.RateLimitDescriptor_Entry{Key: a.key, Value: value})
		} else if !a.optional {
			return nil, false
		}
	}
	if r.hits != nil {
		text, _ := r.hits.Header(subject.Input)
		hits, err := strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(hits) || hits < 0 || hits > maxHits {
			return nil, false
		}
		descriptor.HitsAddend = wrapperspb.UInt64(uint64(hits))
	}
	return descriptor, len(descriptor.Entries) > 0
}

func override(cfg *routev3.RateLimit_Override, metadata map[string]*structpb.Struct) *commonv3.RateLimitDescriptor_RateLimitOverride {
	if fixed := cfg.GetRateLimit(); fixed != nil {
		return &commonv3.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: fixed.GetRequestsPerUnit(), Unit: fixed.GetUnit()}
	}
	if cfg == nil {
		return nil
	}
	fields := lookup.Metadata(metadata, cfg.GetDynamicMetadata().GetMetadataKey()).GetStructValue().GetFields()
	requests, isNumber := fields["requests_per_unit"].GetKind().(*structpb.Value_NumberValue)
	unit, isUnit := typev3.RateLimitUnit_value[fields["unit"].GetStringValue()]
	if !isNumber || !isUnit {
		return nil
	}
	return &commonv3.RateLimitDescriptor_RateLimitOverride{
		RequestsPerUnit: uint32(min(max(requests.NumberValue, 0), math.MaxUint32)), Unit: typev3.RateLimitUnit(unit),
	}
}

// OfRoute is what a route says of rate limits.
type OfRoute struct {
	Cluster            string
	Route, VirtualHost Rules
	IncludeVirtualHost bool
}

// For returns the rules of req's route. It reports false unless that forwards to a cluster.
func For(req *message.Request) (OfRoute, bool) {
	if route, ok := req.Info.Route.(limitedRoute); ok {
		return route.RateLimits(req)
	}
	return OfRoute{}, false
}

// limitedRoute is a route.Entry, whose package builds on this one.
type limitedRoute interface {
	RateLimits(req *message.Request) (OfRoute, bool)
}

// Describe applies a filter's own rules or, if it has none, the route's and its virtual host's.
func (o OfRoute) Describe(own Rules, virtualHost commonv3.VhRateLimitsOptions, subject Subject) []Descriptor {
	subject.Cluster = o.Cluster
	if len(own) > 0 {
		subject.Stage = 0
		return own.Describe(nil, subject)
	}
	descriptors := o.Route.Describe(nil, subject)
	if o.IncludeVirtualHost || virtualHost == commonv3.VhRateLimitsOptions_INCLUDE ||
		(virtualHost == commonv3.VhRateLimitsOptions_OVERRIDE && len(o.Route) == 0) {
		return o.VirtualHost.Describe(descriptors, subject)
	}
	return descriptors
}

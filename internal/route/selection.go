package route

import (
	"maps"
	"math"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	omitcanaryv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/retry/host/omit_canary_hosts/v3"
	omitmetadatav3 "github.com/envoyproxy/go-control-plane/envoy/extensions/retry/host/omit_host_metadata/v3"
	previoushostsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/retry/host/previous_hosts/v3"
	previousprioritiesv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/retry/priority/previous_priorities/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// balancerNamespace is the part of metadata by which endpoints are picked.
const balancerNamespace = "envoy.lb"

func selectionTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RetryPolicy_RetryHostPredicate{}, "name", "typed_config"),
		support.Honour(&routev3.RetryPolicy_RetryPriority{}, "name", "typed_config"),
		support.Honour(&previoushostsv3.PreviousHostsPredicate{}),
		support.Honour(&omitcanaryv3.OmitCanaryHostsPredicate{}),
		support.Honour(&omitmetadatav3.OmitHostMetadataConfig{}, "metadata_match"),
		support.Honour(&previousprioritiesv3.PreviousPrioritiesConfig{}, "update_frequency"),
	}
}

// Selection returns the route's say in which endpoint gets req. The cookies, which keep the
// client on that endpoint, are values of set-cookie.
func (f *Forwarding) Selection(req *message.Request) (sel extension.Selection, cookies []string) {
	sel.Subset = f.subset
	if f.hashPolicies != nil {
		sel.Hash, sel.Hashed, cookies = f.hashPolicies.Hash(req)
	}
	if f.Retry.avoidance != nil {
		sel.History = &extension.History{Avoid: f.Retry.avoidance}
	}
	return sel, cookies
}

// Subset lays the criteria of a metadata_match over those of the level above, which may be nil.
func Subset(outer *structpb.Struct, match *corev3.Metadata) *structpb.Struct {
	inner := match.GetFilterMetadata()[balancerNamespace].GetFields()
	if len(inner) == 0 {
		return outer
	}
	fields := maps.Collect(maps.All(outer.GetFields()))
	maps.Copy(fields, inner)
	return &structpb.Struct{Fields: fields}
}

// compileAvoidance returns nil if a retry may go anywhere.
func compileAvoidance(s compile.Scope, cfg *routev3.RetryPolicy) *extension.Avoidance {
	if len(cfg.GetRetryHostPredicate()) == 0 && cfg.GetRetryPriority() == nil {
		return nil
	}
	a := &extension.Avoidance{Reselections: int(min(max(cfg.GetHostSelectionRetryMaxAttempts(), 1), math.MaxInt32))}
	var omitted []map[string]*structpb.Value
	for i, predicate := range cfg.GetRetryHostPredicate() {
		at, packed := s.Field("retry_host_predicate").Index(i).Field("typed_config"), predicate.GetTypedConfig()
		var byMetadata omitmetadatav3.OmitHostMetadataConfig
		switch {
		case packed.MessageIs(&omitcanaryv3.OmitCanaryHostsPredicate{}):
			omitted = append(omitted, map[string]*structpb.Value{"canary": structpb.NewBoolValue(true)})
		case packed.MessageIs(&byMetadata):
			compile.Unpack(at, packed, &byMetadata)
			if labels := Subset(nil, byMetadata.GetMetadataMatch()); labels != nil {
				omitted = append(omitted, labels.GetFields())
			}
		default:
			a.Tried = compile.Unpack(at, packed, &previoushostsv3.PreviousHostsPredicate{})
		}
	}
	if omitted != nil {
		a.Rejects = func(metadata map[string]*structpb.Struct) bool {
			return slices.ContainsFunc(omitted, func(labels map[string]*structpb.Value) bool { return hasLabels(metadata[balancerNamespace], labels) })
		}
	}
	if priority := cfg.GetRetryPriority(); priority != nil {
		var previous previousprioritiesv3.PreviousPrioritiesConfig
		compile.Unpack(s.Field("retry_priority").Field("typed_config"), priority.GetTypedConfig(), &previous)
		a.PrioritiesEvery = int(previous.GetUpdateFrequency())
	}
	return a
}

// hasLabels takes a list among an endpoint's values to stand for each of its members.
func hasLabels(endpoint *structpb.Struct, labels map[string]*structpb.Value) bool {
	for key, want := range labels {
		got := endpoint.GetFields()[key]
		equal := func(value *structpb.Value) bool { return proto.Equal(value, want) }
		if !equal(got) && !slices.ContainsFunc(got.GetListValue().GetValues(), equal) {
			return false
		}
	}
	return true
}

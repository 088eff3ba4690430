package ratelimit

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// formatKey is the runtime key that turns descriptor values into format strings.
const formatKey = "envoy.reloadable_features.enable_formatter_for_ratelimit_action_descriptor_value"

// action makes one entry of a descriptor.
type action struct {
	key   string
	value valueSource
	// optional leaves out only this entry, and not the descriptor, when there is no value.
	optional bool
}

type valueSource func(Subject) (value string, found bool)

func compileAction(s compile.Scope, cfg *routev3.RateLimit_Action) action {
	a := chooseAction(s, cfg)
	// Protobuf refuses other text, and a call that fails lets the request through by default.
	value := a.value
	a.value = func(subject Subject) (string, bool) {
		text, found := value(subject)
		return protopart.Text(text), found
	}
	return a
}

func chooseAction(s compile.Scope, cfg *routev3.RateLimit_Action) action {
	switch kind := cfg.GetActionSpecifier().(type) {
	case *routev3.RateLimit_Action_SourceCluster_:
		return action{key: "source_cluster", value: func(s Subject) (string, bool) { return s.SourceCluster, true }}
	case *routev3.RateLimit_Action_DestinationCluster_:
		return action{key: "destination_cluster", value: func(s Subject) (string, bool) { return s.Cluster, s.Cluster != "" }}
	case *routev3.RateLimit_Action_RemoteAddress_:
		return action{key: "remote_address", value: func(s Subject) (string, bool) { return s.Info.ClientIP.String(), s.Info.ClientIP.IsValid() }}
	case *routev3.RateLimit_Action_MaskedRemoteAddress_:
		return action{key: "masked_remote_address", value: maskedAddress(kind.MaskedRemoteAddress)}
	case *routev3.RateLimit_Action_RequestHeaders_:
		a := kind.RequestHeaders
		return action{a.GetDescriptorKey(), headerValue(strings.ToLower(a.GetHeaderName())), a.GetSkipIfAbsent()}
	case *routev3.RateLimit_Action_QueryParameters_:
		a := kind.QueryParameters
		value := func(s Subject) (string, bool) { return lookup.DecodedQuery(s.Request.Path, a.GetQueryParameterName()) }
		return action{cmp.Or(a.GetDescriptorKey(), "query_param"), value, a.GetSkipIfAbsent()}
	case *routev3.RateLimit_Action_DynamicMetadata:
		a := kind.DynamicMetadata
		return action{key: a.GetDescriptorKey(), value: metadataValue(routev3.RateLimit_Action_MetaData_DYNAMIC, a.GetMetadataKey(), a.GetDefaultValue())}
	case *routev3.RateLimit_Action_Metadata:
		a := kind.Metadata
		return action{a.GetDescriptorKey(), metadataValue(a.GetSource(), a.GetMetadataKey(), a.GetDefaultValue()), a.GetSkipIfAbsent()}
	case *routev3.RateLimit_Action_GenericKey_:
		a := kind.GenericKey
		return action{key: cmp.Or(a.GetDescriptorKey(), "generic_key"), value: statedValue(s.Field("generic_key"), a)}
	case *routev3.RateLimit_Action_HeaderValueMatch_:
		return headerMatch(s.Field("header_value_match"), kind.HeaderValueMatch)
	case *routev3.RateLimit_Action_QueryParameterValueMatch_:
		return queryMatch(s.Field("query_parameter_value_match"), kind.QueryParameterValueMatch)
	case *routev3.RateLimit_Action_RemoteAddressMatch_:
		return addressMatch(s.Field("remote_address_match"), kind.RemoteAddressMatch)
	}
	// The walk has refused it.
	return action{}
}

// headerValue takes the first value. An injected credential counts as missing.
func headerValue(name string) valueSource {
	return func(s Subject) (string, bool) {
		if strings.HasPrefix(name, ":") || name == "host" {
			return s.Request.Lookup(name)
		}
		if s.Request.Header.IsCredential(name) {
			return "", false
		}
		return s.Request.Header.Lookup(name)
	}
}

func maskedAddress(cfg *routev3.RateLimit_Action_MaskedRemoteAddress) valueSource {
	return func(s Subject) (string, bool) {
		bits := compile.Uint32(cfg.GetV6PrefixMaskLen(), 128)
		if s.Info.ClientIP.Is4() {
			bits = compile.Uint32(cfg.GetV4PrefixMaskLen(), 32)
		}
		prefix, err := s.Info.ClientIP.Prefix(int(bits))
		return prefix.String(), err == nil && prefix.IsValid()
	}
}

func metadataValue(source routev3.RateLimit_Action_MetaData_Source, key *metadatav3.MetadataKey, fallback string) valueSource {
	return func(s Subject) (string, bool) {
		value := cmp.Or(lookup.Metadata(s.metadata(source), key).GetStringValue(), fallback)
		return value, value != ""
	}
}

func (s Subject) metadata(source routev3.RateLimit_Action_MetaData_Source) map[string]*structpb.Struct {
	switch source {
	case routev3.RateLimit_Action_MetaData_DYNAMIC:
		return s.Info.Metadata
	case routev3.RateLimit_Action_MetaData_ROUTE_ENTRY:
		if s.Info.Route != nil {
			return s.Info.Route.Metadata()
		}
	case routev3.RateLimit_Action_MetaData_CLUSTER_ENTRY:
		if cluster, found := s.Clusters.Get(s.Cluster); found {
			return cluster.Metadata()
		}
	case routev3.RateLimit_Action_MetaData_CLUSTER_LOCALITY_ENTRY:
		return s.Info.Upstream.LocalityMetadata
	}
	return nil
}

type stated interface {
	GetDescriptorValue() string
	GetDefaultValue() string
}

// statedValue is plain text unless the runtime says otherwise when it is compiled.
func statedValue(s compile.Scope, cfg stated) valueSource {
	if runtimekeys.Bool(s, formatKey, false).Load() {
		return formattedValue(s, cfg)
	}
	return func(Subject) (string, bool) { return cfg.GetDescriptorValue(), true }
}

func formattedValue(s compile.Scope, cfg stated) valueSource {
	template := format.Compile(s.Field("descriptor_value"), cfg.GetDescriptorValue())
	return func(subject Subject) (string, bool) {
		text, credential := template.Header(subject.Input)
		if credential || text == "" {
			text = cfg.GetDefaultValue()
		}
		return text, text != ""
	}
}

func (source valueSource) when(holds func(Subject) bool) valueSource {
	return func(s Subject) (string, bool) {
		if !holds(s) {
			return "", false
		}
		return source(s)
	}
}

func headerMatch(s compile.Scope, cfg *routev3.RateLimit_Action_HeaderValueMatch) action {
	headers, expected := matcher.CompileHeaders(s.Field("headers"), cfg.GetHeaders()), compile.Bool(cfg.GetExpectMatch(), true)
	return action{
		key:   cmp.Or(cfg.GetDescriptorKey(), "header_match"),
		value: statedValue(s, cfg).when(func(s Subject) bool { return headers.MatchAll(s.Request) == expected }),
	}
}

func queryMatch(s compile.Scope, cfg *routev3.RateLimit_Action_QueryParameterValueMatch) action {
	var conditions []func(path string) bool
	for i, parameter := range cfg.GetQueryParameters() {
		conditions = append(conditions, matcher.CompileQuery(s.Field("query_parameters").Index(i), parameter, lookup.DecodedQuery))
	}
	expected := compile.Bool(cfg.GetExpectMatch(), true)
	return action{
		key: cmp.Or(cfg.GetDescriptorKey(), "query_match"),
		value: statedValue(s, cfg).when(func(s Subject) bool {
			return slices.ContainsFunc(conditions, func(holds func(string) bool) bool { return !holds(s.Request.Path) }) != expected
		}),
	}
}

func addressMatch(s compile.Scope, cfg *routev3.RateLimit_Action_RemoteAddressMatch) action {
	prefixes := matcher.CompileRanges(s.Field("address_matcher").Field("ranges"), cfg.GetAddressMatcher().GetRanges())
	return action{
		key: cmp.Or(cfg.GetDescriptorKey(), "remote_address_match"),
		value: formattedValue(s, cfg).when(func(s Subject) bool {
			listed := slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(s.Info.ClientIP) })
			return s.Info.ClientIP.IsValid() && listed != cfg.GetAddressMatcher().GetInvertMatch()
		}),
	}
}

package unified

import (
	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	legacyv3 "github.com/envoyproxy/go-control-plane/envoy/config/common/matcher/v3"
	environmentv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/environment_variable/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/network/v3"
	sslv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/ssl/v3"
	socketv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/transport_socket/v3"
	hashingv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/consistent_hashing/v3"
	ipv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/ip/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/metadata/v3"
	fractionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/runtime_fraction/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles. An action's table is its place's.
func Tables() []support.Table {
	tables := append(inputTables(),
		support.Honour(&xdscorev3.TypedExtensionConfig{}, "name", "typed_config"),
		support.Honour(&xdsmatcherv3.StringMatcher{}, "exact", "prefix", "suffix", "contains", "safe_regex", "ignore_case"),
		support.Honour(&xdsmatcherv3.RegexMatcher{}, "regex", "google_re2"),
		support.Honour(&xdsmatcherv3.RegexMatcher_GoogleRE2{}),
		support.Honour(&xdsmatcherv3.IPMatcher{}, "range_matchers"),
		support.Honour(&xdsmatcherv3.IPMatcher_IPRangeMatcher{}, "ranges", "on_match", "exclusive"),
		support.Honour(&xdsmatcherv3.ServerNameMatcher{}, "domain_matchers"),
		support.Honour(&xdsmatcherv3.ServerNameMatcher_DomainMatcher{}, "domains", "on_match"),
		support.Honour(&xdsmatcherv3.CelMatcher{}, "expr_match").Harmless("it is a comment", "description"),
		support.Honour(&ipv3.Ip{}, "cidr_ranges", "stat_prefix"),
		support.Honour(&metadatav3.Metadata{}, "value", "invert"),
		support.Honour(&hashingv3.ConsistentHashing{}, "threshold", "modulo", "seed"),
		support.Honour(&fractionv3.RuntimeFraction{}, "runtime_fraction", "seed"),
	)
	both := func(xds, legacy proto.Message, fields ...string) {
		tables = append(tables, support.Honour(xds, fields...), support.Honour(legacy, fields...))
	}
	both(&xdsmatcherv3.Matcher{}, &legacyv3.Matcher{}, "matcher_list", "matcher_tree", "on_no_match")
	both(&xdsmatcherv3.Matcher_OnMatch{}, &legacyv3.Matcher_OnMatch{}, "matcher", "action", "keep_matching")
	both(&xdsmatcherv3.Matcher_MatcherList{}, &legacyv3.Matcher_MatcherList{}, "matchers")
	both(&xdsmatcherv3.Matcher_MatcherList_FieldMatcher{}, &legacyv3.Matcher_MatcherList_FieldMatcher{}, "predicate", "on_match")
	both(&xdsmatcherv3.Matcher_MatcherList_Predicate{}, &legacyv3.Matcher_MatcherList_Predicate{},
		"single_predicate", "or_matcher", "and_matcher", "not_matcher")
	both(&xdsmatcherv3.Matcher_MatcherList_Predicate_SinglePredicate{}, &legacyv3.Matcher_MatcherList_Predicate_SinglePredicate{},
		"input", "value_match", "custom_match")
	both(&xdsmatcherv3.Matcher_MatcherList_Predicate_PredicateList{}, &legacyv3.Matcher_MatcherList_Predicate_PredicateList{}, "predicate")
	both(&xdsmatcherv3.Matcher_MatcherTree{}, &legacyv3.Matcher_MatcherTree{}, "input", "exact_match_map", "prefix_match_map", "custom_match")
	both(&xdsmatcherv3.Matcher_MatcherTree_MatchMap{}, &legacyv3.Matcher_MatcherTree_MatchMap{}, "map")
	return tables
}

func inputTables() []support.Table {
	return []support.Table{
		support.Honour(&matcherv3.HttpRequestHeaderMatchInput{}, "header_name"),
		support.Honour(&matcherv3.HttpRequestQueryParamMatchInput{}, "query_param"),
		support.Honour(&matcherv3.HttpResponseHeaderMatchInput{}, "header_name"),
		support.Honour(&matcherv3.HttpResponseTrailerMatchInput{}, "header_name"),
		support.Honour(&matcherv3.HttpResponseStatusCodeMatchInput{}),
		support.Honour(&matcherv3.HttpResponseStatusCodeClassMatchInput{}),
		support.Honour(&matcherv3.HttpResponseLocalReplyMatchInput{}),
		support.Honour(&xdsmatcherv3.HttpAttributesCelMatchInput{}),

		support.Honour(&networkv3.DestinationIPInput{}),
		support.Honour(&networkv3.DestinationPortInput{}),
		support.Honour(&networkv3.SourceIPInput{}),
		support.Honour(&networkv3.SourcePortInput{}),
		support.Honour(&networkv3.DirectSourceIPInput{}),
		support.Honour(&networkv3.SourceTypeInput{}),
		support.Honour(&networkv3.ServerNameInput{}),
		support.Honour(&networkv3.TransportProtocolInput{}),
		support.Honour(&networkv3.ApplicationProtocolInput{}),
		support.Honour(&networkv3.FilterStateInput{}, "key", "field"),
		support.Honour(&networkv3.DynamicMetadataInput{}, "filter", "path"),
		support.Honour(&networkv3.DynamicMetadataInput_PathSegment{}, "key"),

		support.Honour(&sslv3.UriSanInput{}),
		support.Honour(&sslv3.DnsSanInput{}),
		support.Honour(&sslv3.SubjectInput{}),
		support.Honour(&environmentv3.Config{}, "name"),

		support.Honour(&socketv3.EndpointMetadataInput{}, "filter", "path"),
		support.Honour(&socketv3.EndpointMetadataInput_PathSegment{}, "key"),
		support.Honour(&socketv3.LocalityMetadataInput{}, "filter", "path"),
		support.Honour(&socketv3.LocalityMetadataInput_PathSegment{}, "key"),
	}
}

package unified

import (
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"
	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	hashingv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/consistent_hashing/v3"
	ipv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/ip/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/metadata/v3"
	fractionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/runtime_fraction/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type predicate func(Data) Result

// leaves compiles the parts of a matcher that know nothing of actions.
type leaves struct {
	allowed, used Inputs
	stats         stats.Scope
	node          *corev3.Node
	// strict tells an evaluation error from false.
	strict bool
}

func resultOf(holds bool) Result {
	if holds {
		return Matched
	}
	return NoMatch
}

// unpack returns nil for what the walk has refused.
func unpack(packed *anypb.Any) proto.Message {
	msg, err := packed.UnmarshalNew()
	if err != nil {
		return nil
	}
	return msg
}

func (l *leaves) predicate(s compile.Scope, cfg *xdsmatcherv3.Matcher_MatcherList_Predicate) predicate {
	switch {
	case cfg.GetOrMatcher() != nil:
		return l.combine(s.Field("or_matcher"), cfg.GetOrMatcher(), Matched, NoMatch)
	case cfg.GetAndMatcher() != nil:
		return l.combine(s.Field("and_matcher"), cfg.GetAndMatcher(), NoMatch, Matched)
	case cfg.GetNotMatcher() != nil:
		inner := l.predicate(s.Field("not_matcher"), cfg.GetNotMatcher())
		return func(d Data) Result {
			result := inner(d)
			if result == Matched || result == NoMatch {
				return resultOf(result == NoMatch)
			}
			return result
		}
	}
	return l.single(s.Field("single_predicate"), cfg.GetSinglePredicate())
}

// combine gives decisive if any member does, and otherwise neutral unless one is in doubt.
func (l *leaves) combine(s compile.Scope, cfg *xdsmatcherv3.Matcher_MatcherList_Predicate_PredicateList, decisive, neutral Result) predicate {
	var members []predicate
	for i, member := range cfg.GetPredicate() {
		members = append(members, l.predicate(s.Field("predicate").Index(i), member))
	}
	return func(d Data) Result {
		overall := neutral
		for _, member := range members {
			switch result := member(d); {
			case result == decisive:
				return decisive
			case result != neutral && overall != Pending:
				overall = result
			}
		}
		return overall
	}
}

func (l *leaves) single(s compile.Scope, cfg *xdsmatcherv3.Matcher_MatcherList_Predicate_SinglePredicate) predicate {
	inputAt, input := s.Field("input").Field("typed_config"), cfg.GetInput().GetTypedConfig()
	at, packed := s.Field("custom_match").Field("typed_config"), cfg.GetCustomMatch().GetTypedConfig()
	var matches matcher.String
	switch custom := unpack(packed).(type) {
	case *xdsmatcherv3.CelMatcher:
		return l.expression(at, custom, inputAt, input)
	case *metadatav3.Metadata:
		read, matches := l.metadataInput(inputAt, input), matcher.CompileValue(at.Field("value"), custom.GetValue())
		return func(d Data) Result { return resultOf(matches(read(d)) != custom.GetInvert()) }
	case *ipv3.Ip:
		matches = l.inRanges(at, custom)
	case *hashingv3.ConsistentHashing:
		matches = aboveThreshold(at, custom)
	case *fractionv3.RuntimeFraction:
		matches = inFraction(at, custom)
		if custom.GetRuntimeFraction().GetRuntimeKey() != "" {
			l.used |= Runtime
		}
	default:
		if cfg.GetCustomMatch() != nil {
			at.Failf("docs/reference/matchers.md lists the input matchers", "type %q cannot be a predicate's custom_match", compile.TypeName(packed))
		}
		matches = matcher.CompileString(s.Field("value_match"), envoyForm(cfg.GetValueMatch()))
	}
	read := l.textInput(inputAt, input)
	return func(d Data) Result {
		value, result := read(d)
		if result != Matched {
			return result
		}
		return resultOf(matches(value))
	}
}

func envoyForm(cfg *xdsmatcherv3.StringMatcher) *matcherv3.StringMatcher {
	converted := &matcherv3.StringMatcher{IgnoreCase: cfg.GetIgnoreCase()}
	switch p := cfg.GetMatchPattern().(type) {
	case *xdsmatcherv3.StringMatcher_Exact:
		converted.MatchPattern = &matcherv3.StringMatcher_Exact{Exact: p.Exact}
	case *xdsmatcherv3.StringMatcher_Prefix:
		converted.MatchPattern = &matcherv3.StringMatcher_Prefix{Prefix: p.Prefix}
	case *xdsmatcherv3.StringMatcher_Suffix:
		converted.MatchPattern = &matcherv3.StringMatcher_Suffix{Suffix: p.Suffix}
	case *xdsmatcherv3.StringMatcher_Contains:
		converted.MatchPattern = &matcherv3.StringMatcher_Contains{Contains: p.Contains}
	case *xdsmatcherv3.StringMatcher_SafeRegex:
		converted.MatchPattern = &matcherv3.StringMatcher_SafeRegex{SafeRegex: &matcherv3.RegexMatcher{Regex: p.SafeRegex.GetRegex()}}
	}
	return converted
}

func (l *leaves) expression(s compile.Scope, cfg *xdsmatcherv3.CelMatcher, inputAt compile.Scope, input *anypb.Any) predicate {
	if _, ok := unpack(input).(*xdsmatcherv3.HttpAttributesCelMatchInput); !ok {
		inputAt.Fail("a CelMatcher cannot read this input", "use xds.type.matcher.v3.HttpAttributesCelMatchInput")
	}
	l.need(inputAt, input, Request)
	expression, strict := cel.CompileXDS(s.Field("expr_match"), cfg.GetExprMatch(), cel.Options{Node: l.node}), l.strict
	waits := expression != nil && expression.ReadsResponse()
	if waits {
		l.used |= Response
	}
	if waits && l.allowed&Response == 0 {
		s.Field("expr_match").Fail("there is no response yet when this expression runs", "use attributes of the request")
	}
	return func(d Data) Result {
		if waits && d.Response == nil {
			return Pending
		}
		holds, err := expression.Match(cel.Input{Request: d.Request, Response: d.Response, Trailer: d.ResponseTrailer})
		if err != nil && strict {
			return failed
		}
		return resultOf(holds)
	}
}

func (l *leaves) inRanges(s compile.Scope, cfg *ipv3.Ip) matcher.String {
	var ranges rangeTable[struct{}]
	ranges.add(compile.Prefixes(s.Field("cidr_ranges"), cfg.GetCidrRanges()), struct{}{})
	scope, release := l.stats.Sub(cfg.GetStatPrefix()).Hold()
	s.OnRelease(release)
	unparsed := scope.Counter("ip_parsing_failed")
	return func(value string) bool {
		addr, err := netip.ParseAddr(value)
		if err != nil && value != "" {
			unparsed.Inc()
		}
		return err == nil && slices.ContainsFunc(ranges.lengths, func(length int) bool { return ranges.at(addr, length) != nil })
	}
}

func aboveThreshold(s compile.Scope, cfg *hashingv3.ConsistentHashing) matcher.String {
	if cfg.GetThreshold() > cfg.GetModulo() {
		s.Field("threshold").Fail("it is greater than modulo", "lower it")
	}
	return func(value string) bool {
		return hash(value, cfg.GetSeed())%uint64(cfg.GetModulo()) >= uint64(cfg.GetThreshold())
	}
}

// inFraction reduces the hash by the default's denominator, and so picks the values that Envoy picks.
func inFraction(s compile.Scope, cfg *fractionv3.RuntimeFraction) matcher.String {
	const million = 1_000_000
	share := runtimekeys.Fraction(s.Field("runtime_fraction"), cfg.GetRuntimeFraction())
	denominator := runtimekeys.Denominator(cfg.GetRuntimeFraction().GetDefaultValue())
	return func(value string) bool {
		return share.Load().Includes(hash(value, cfg.GetSeed()) % denominator * (million / denominator))
	}
}

func hash(value string, seed uint64) uint64 {
	var digest xxhash.Digest
	digest.ResetWithSeed(seed)
	_, _ = digest.WriteString(value) // It cannot fail.
	return digest.Sum64()
}

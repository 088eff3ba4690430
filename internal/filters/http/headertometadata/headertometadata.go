// Package headertometadata is the filter that copies headers and cookies into dynamic metadata.
package headertometadata

import (
	"cmp"
	"encoding/base64"
	"math"
	"strconv"
	"strings"

	h2mv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/header_to_metadata/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/support"
)

const (
	defaultNamespace = "envoy.filters.http.header_to_metadata"
	maxValue         = 8 << 10
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&h2mv3.Config{}, "request_rules", "response_rules").Harmless("the filter has no statistics", "stat_prefix"),
			support.Honour(&h2mv3.Config_Rule{}, "header", "cookie", "on_header_present", "on_header_missing", "remove"),
			support.Honour(&h2mv3.Config_KeyValuePair{}, "metadata_namespace", "key", "value", "regex_value_rewrite", "type", "encode"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *h2mv3.Config) message.Filter {
			return filter{ctx.FilterName, compileRuleSet(ctx.Scope, cfg)}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *h2mv3.Config) message.FilterConfig {
			return compileRuleSet(ctx.Scope, cfg)
		}),
	}
}

type ruleSet struct{ request, response []rule }

func (*ruleSet) IsFilterConfig() {}

func compileRuleSet(s compile.Scope, cfg *h2mv3.Config) *ruleSet {
	return &ruleSet{compileRules(s.Field("request_rules"), cfg.GetRequestRules()), compileRules(s.Field("response_rules"), cfg.GetResponseRules())}
}

type rule struct {
	cfg    *h2mv3.Config_Rule
	header string
	// rewrite may be nil.
	rewrite func(string) string
}

func compileRules(s compile.Scope, list []*h2mv3.Config_Rule) (rules []rule) {
	for i, cfg := range list {
		at, present, missing := s.Index(i), cfg.GetOnHeaderPresent(), cfg.GetOnHeaderMissing()
		switch {
		case (cfg.GetHeader() == "") == (cfg.GetCookie() == ""):
			at.Fail("it needs just one of header and cookie", "set the one, and remove the other")
		case present == nil && missing == nil:
			at.Fail("it sets no metadata", "set on_header_present, on_header_missing or both")
		case cfg.GetRemove() && (cfg.GetCookie() != "" || strings.HasPrefix(cfg.GetHeader(), ":") || strings.EqualFold(cfg.GetHeader(), "host")):
			at.Field("remove").Fail("only an ordinary header can be removed", "remove this field")
		case missing != nil && (missing.GetValue() == "" || missing.GetRegexValueRewrite() != nil):
			at.Field("on_header_missing").Fail("there is no header to take a value from", "set value, and no regex_value_rewrite")
		case present.GetValue() != "" && present.GetRegexValueRewrite() != nil:
			at.Field("on_header_present").Fail("it has both value and regex_value_rewrite", "keep one of them")
		}
		r := rule{cfg: cfg, header: strings.ToLower(cfg.GetHeader())}
		if rewrite := present.GetRegexValueRewrite(); rewrite != nil {
			r.rewrite = matcher.CompileSubstitution(at.Field("on_header_present").Field("regex_value_rewrite"), rewrite)
		}
		rules = append(rules, r)
	}
	return rules
}

type filter struct {
	name string
	own  *ruleSet
}

// RoundTrip applies the rules for the request, and then those for its response.
func (f filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	rules := extension.PerRoute(req, f.name, f.own)
	for _, r := range rules.request {
		r.apply(req, &req.Header, req.Info)
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	for _, r := range rules.response {
		r.apply(resp, &resp.Header, req.Info)
	}
	return resp, nil
}

func (r rule) apply(msg matcher.Message, header *message.Header, info *message.Info) {
	// Metadata is logged and sent to other services, so an injected credential counts as missing.
	text, found := msg.Lookup(r.header)
	found = found && !header.IsCredential(r.header)
	if cookie := r.cfg.GetCookie(); cookie != "" {
		text, _ = lookup.Cookie(header, cookie)
		found = text != "" && !header.IsCredential("cookie")
	}
	if r.cfg.GetRemove() {
		header.Del(r.header)
	}
	pair := r.cfg.GetOnHeaderPresent()
	if !found {
		pair = r.cfg.GetOnHeaderMissing()
	} else if r.rewrite != nil {
		text = r.rewrite(text)
	}
	if pair == nil {
		return
	}
	if value := parse(cmp.Or(pair.GetValue(), text), pair); value != nil {
		info.SetMetadata(cmp.Or(pair.GetMetadataNamespace(), defaultNamespace), pair.GetKey(), value)
	}
}

// parse returns nil unless text is a value of the pair's type.
func parse(text string, pair *h2mv3.Config_KeyValuePair) *structpb.Value {
	if text == "" || len(text) >= maxValue {
		return nil
	}
	if pair.GetEncode() == h2mv3.Config_BASE64 {
		decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(text, "="))
		if err != nil {
			return nil
		}
		text = string(decoded)
	}
	switch pair.GetType() {
	case h2mv3.Config_NUMBER:
		if number, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && !math.IsNaN(number) && !math.IsInf(number, 0) {
			return structpb.NewNumberValue(number)
		}
	case h2mv3.Config_PROTOBUF_VALUE:
		if value := new(structpb.Value); proto.Unmarshal([]byte(text), value) == nil && value.GetKind() != nil {
			return value
		}
	default:
		return structpb.NewStringValue(protopart.Text(text))
	}
	return nil
}

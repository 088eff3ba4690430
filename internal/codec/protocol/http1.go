package protocol

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	preservev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/header_formatters/preserve_case/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
)

func compileHTTP1(s compile.Scope, cfg *corev3.Http1ProtocolOptions, defaults codec.HTTP1Options) codec.HTTP1Options {
	return codec.HTTP1Options{
		AcceptHTTP10:       cfg.GetAcceptHttp_10(),
		DefaultHostFor10:   cfg.GetDefaultHostForHttp_10(),
		AllowAbsoluteURL:   compile.Bool(cfg.GetAllowAbsoluteUrl(), defaults.AllowAbsoluteURL),
		AllowCustomMethods: cfg.GetAllowCustomMethods(),
		EnableTrailers:     cfg.GetEnableTrailers(),
		ProperCase:         cfg.GetHeaderKeyFormat().GetProperCaseWords() != nil,
		SendAbsoluteURL:    cfg.GetSendFullyQualifiedUrl(),
		PreserveCase:       compileFormatter(s.Field("header_key_format").Field("stateful_formatter"), cfg.GetHeaderKeyFormat().GetStatefulFormatter()),
		IgnoresUpgrade:     compileIgnoredUpgrades(s.Field("ignore_http_11_upgrade"), cfg.GetIgnoreHttp_11Upgrade()),
	}
}

func compileFormatter(s compile.Scope, formatter *corev3.TypedExtensionConfig) *codec.PreserveCase {
	var cfg preservev3.PreserveCaseFormatterConfig
	if formatter == nil || !compile.Unpack(s.Field("typed_config"), formatter.GetTypedConfig(), &cfg) {
		return nil
	}
	return &codec.PreserveCase{
		ForwardReason: cfg.GetForwardReasonPhrase(),
		ProperCase:    cfg.GetFormatterTypeOnEnvoyHeaders() == preservev3.PreserveCaseFormatterConfig_PROPER_CASE,
	}
}

func compileIgnoredUpgrades(s compile.Scope, list []*matcherv3.StringMatcher) func(string) bool {
	if len(list) == 0 {
		return nil
	}
	matchers := make([]matcher.String, len(list))
	for i, cfg := range list {
		matchers[i] = matcher.CompileString(s.Index(i), cfg)
	}
	return func(protocol string) bool {
		return slices.ContainsFunc(matchers, func(matches matcher.String) bool { return matches(protocol) })
	}
}

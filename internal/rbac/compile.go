package rbac

import (
	"fmt"
	"net/netip"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	mtlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/rbac/principals/mtls_authenticated/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/pathrule"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/uritemplate"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&rbacv3.RBAC{}, "action", "policies").
			Refused("log the filter's dynamic metadata with access_log", "audit_logging_options"),
		support.Honour(&rbacv3.Policy{}, "permissions", "principals", "condition", "checked_condition", "cel_config"),
		support.Honour(&rbacv3.Action{}, "name", "action"),
		support.Honour(&rbacv3.Permission{},
			"and_rules", "or_rules", "not_rule", "any", "header", "url_path", "destination_ip", "destination_port",
			"destination_port_range", "requested_server_name", "metadata", "sourced_metadata", "matcher", "uri_template"),
		support.Honour(&rbacv3.Permission_Set{}, "rules"),
		support.Honour(&rbacv3.Principal{},
			"and_ids", "or_ids", "not_id", "any", "authenticated", "source_ip", "direct_remote_ip", "remote_ip",
			"header", "url_path", "metadata", "sourced_metadata", "filter_state", "custom"),
		support.Honour(&mtlsv3.Config{}, "san_matcher", "any_validated_client_certificate"),
		support.Honour(&rbacv3.Principal_Set{}, "ids"),
		support.Honour(&rbacv3.Principal_Authenticated{}, "principal_name"),
		support.Honour(&rbacv3.SourcedMetadata{}, "metadata_matcher", "metadata_source"),
		support.Honour(&matcherv3.PathMatcher{}, "path"),
		support.Honour(&egressv1.Path{}, "pattern"),
	}
}

type predicate func(subject) bool

type compiler struct {
	engine *Engine
	layer  Layer
	// negated is true anywhere below a not_rule.
	negated bool
	// denies is true where a match counts against the request.
	denies bool
}

func (c compiler) permission(s compile.Scope, cfg *rbacv3.Permission) predicate {
	switch rule := cfg.GetRule().(type) {
	case *rbacv3.Permission_Any:
		return always
	case *rbacv3.Permission_AndRules:
		return allOf(compileEach(s.Field("and_rules").Field("rules"), rule.AndRules.GetRules(), c.permission))
	case *rbacv3.Permission_OrRules:
		return anyOf(compileEach(s.Field("or_rules").Field("rules"), rule.OrRules.GetRules(), c.permission))
	case *rbacv3.Permission_NotRule:
		c.negated, c.denies = true, !c.denies
		return not(c.permission(s.Field("not_rule"), rule.NotRule))
	case *rbacv3.Permission_Header:
		return c.header(s.Field("header"), rule.Header)
	case *rbacv3.Permission_UrlPath:
		return c.urlPath(s.Field("url_path"), rule.UrlPath)
	case *rbacv3.Permission_UriTemplate:
		c.needRequest(s.Field("uri_template"))
		template := uritemplate.Compile(s.Field("uri_template"), rule.UriTemplate)
		if c.denies {
			template = template.Inclusive()
		}
		return func(sub subject) bool { return template.Matches(sub.req.Path) }
	case *rbacv3.Permission_Matcher:
		return c.resolvedPath(s.Field("matcher").Field("typed_config"), rule.Matcher)
	case *rbacv3.Permission_DestinationIp:
		return inRange(s.Field("destination_ip"), rule.DestinationIp, subject.localIP)
	case *rbacv3.Permission_DestinationPort:
		return onPorts(int32(rule.DestinationPort), int32(rule.DestinationPort)+1)
	case *rbacv3.Permission_DestinationPortRange:
		start, end := rule.DestinationPortRange.GetStart(), rule.DestinationPortRange.GetEnd()
		if start < 0 || end > 1<<16 || start >= end {
			s.Field("destination_port_range").Fail("this is not a range of ports", "give a start of at least 0, and a greater end of at most 65536")
		}
		return onPorts(start, end)
	case *rbacv3.Permission_RequestedServerName:
		matches := matcher.CompileString(s.Field("requested_server_name"), rule.RequestedServerName)
		return func(sub subject) bool { return matches(sub.serverName()) }
	case *rbacv3.Permission_Metadata:
		return hasMetadata(s.Field("metadata"), rule.Metadata)
	case *rbacv3.Permission_SourcedMetadata:
		return c.sourcedMetadata(s.Field("sourced_metadata"), rule.SourcedMetadata)
	}
	// The walk has refused any other rule, and a missing one.
	return not(always)
}

func (c compiler) principal(s compile.Scope, cfg *rbacv3.Principal) predicate {
	switch id := cfg.GetIdentifier().(type) {
	case *rbacv3.Principal_Any:
		return always
	case *rbacv3.Principal_AndIds:
		return allOf(compileEach(s.Field("and_ids").Field("ids"), id.AndIds.GetIds(), c.principal))
	case *rbacv3.Principal_OrIds:
		return anyOf(compileEach(s.Field("or_ids").Field("ids"), id.OrIds.GetIds(), c.principal))
	case *rbacv3.Principal_NotId:
		return not(c.principal(s.Field("not_id"), id.NotId))
	case *rbacv3.Principal_Authenticated_:
		if id.Authenticated.GetPrincipalName() == nil {
			return subject.usesTLS
		}
		matches := matcher.CompileString(s.Field("authenticated").Field("principal_name"), id.Authenticated.GetPrincipalName())
		return func(sub subject) bool { return sub.isNamed(matches) }
	case *rbacv3.Principal_Custom:
		return verifiedClient(s.Field("custom").Field("typed_config"), id.Custom)
	case *rbacv3.Principal_SourceIp:
		return inRange(s.Field("source_ip"), id.SourceIp, subject.peerIP)
	case *rbacv3.Principal_DirectRemoteIp:
		return inRange(s.Field("direct_remote_ip"), id.DirectRemoteIp, subject.socketIP)
	case *rbacv3.Principal_RemoteIp:
		return inRange(s.Field("remote_ip"), id.RemoteIp, subject.clientIP)
	case *rbacv3.Principal_Header:
		return c.header(s.Field("header"), id.Header)
	case *rbacv3.Principal_UrlPath:
		return c.urlPath(s.Field("url_path"), id.UrlPath)
	case *rbacv3.Principal_Metadata:
		return hasMetadata(s.Field("metadata"), id.Metadata)
	case *rbacv3.Principal_SourcedMetadata:
		return c.sourcedMetadata(s.Field("sourced_metadata"), id.SourcedMetadata)
	case *rbacv3.Principal_FilterState:
		matches := matcher.CompileState(s.Field("filter_state"), id.FilterState)
		return func(sub subject) bool { return matches(sub.state()) }
	}
	// The walk has refused any other identifier, and a missing one.
	return not(always)
}

func (c compiler) needRequest(s compile.Scope) {
	if c.layer == Connections {
		s.Fail("a network filter sees no headers, paths or routes", "move the policy to envoy.filters.http.rbac")
	}
}

func (c compiler) header(s compile.Scope, cfg *routev3.HeaderMatcher) predicate {
	c.needRequest(s)
	headers := matcher.CompileHeader(s, cfg)
	return func(sub subject) bool { return headers.MatchAll(sub.req) }
}

func (c compiler) urlPath(s compile.Scope, cfg *matcherv3.PathMatcher) predicate {
	c.needRequest(s)
	matches := matcher.CompileString(s.Field("path"), cfg.GetPath())
	return func(sub subject) bool {
		path, _ := sub.req.SplitPath()
		return path != "" && matches(path)
	}
}

func (c compiler) resolvedPath(s compile.Scope, extension *corev3.TypedExtensionConfig) predicate {
	c.needRequest(s)
	var cfg egressv1.Path
	if !compile.Unpack(s, extension.GetTypedConfig(), &cfg) {
		return not(always)
	}
	if c.negated || c.engine.action == rbacv3.RBAC_DENY {
		s.Fail("a Path holds only if every reading of the path matches, so under DENY or not_rule an encoded path would get through",
			"list what is allowed, under ALLOW")
	}
	pattern, err := pathrule.Compile(cfg.GetPattern())
	if err != nil {
		cause, fix, _ := strings.Cut(err.Error(), "; ")
		s.Field("pattern").Fail(cause, fix)
	}
	c.engine.judgesOverrides = true
	return func(sub subject) bool { return pattern.Match(sub.req.Path) }
}

func inRange(s compile.Scope, cfg *corev3.CidrRange, address func(subject) netip.Addr) predicate {
	prefix, err := netip.ParsePrefix(fmt.Sprint(cfg.GetAddressPrefix(), "/", cfg.GetPrefixLen().GetValue()))
	if err != nil {
		s.Fail("this is not an address range", "write an IP address in address_prefix and a prefix_len that fits it")
	}
	return func(sub subject) bool { return prefix.Contains(address(sub).Unmap().WithZone("")) }
}

func onPorts(start, end int32) predicate {
	return func(sub subject) bool {
		local := sub.local()
		return local.IsValid() && start <= int32(local.Port()) && int32(local.Port()) < end
	}
}

func hasMetadata(s compile.Scope, cfg *matcherv3.MetadataMatcher) predicate {
	matches := matcher.CompileMetadata(s, cfg)
	return func(sub subject) bool { return matches(sub.metadata()) }
}

func (c compiler) sourcedMetadata(s compile.Scope, cfg *rbacv3.SourcedMetadata) predicate {
	if cfg.GetMetadataSource() != rbacv3.MetadataSource_ROUTE {
		return hasMetadata(s.Field("metadata_matcher"), cfg.GetMetadataMatcher())
	}
	c.needRequest(s.Field("metadata_source"))
	matches := matcher.CompileMetadata(s.Field("metadata_matcher"), cfg.GetMetadataMatcher())
	return func(sub subject) bool { return sub.req.Info.Route != nil && matches(sub.req.Info.Route.Metadata()) }
}

// verifiedClient is unlike authenticated in that a certificate taken on trust never matches.
func verifiedClient(s compile.Scope, extension *corev3.TypedExtensionConfig) predicate {
	var cfg mtlsv3.Config
	switch {
	case !compile.Unpack(s, extension.GetTypedConfig(), &cfg):
	case cfg.GetSanMatcher() != nil:
		san := secret.CompileSAN(s.Field("san_matcher"), cfg.GetSanMatcher())
		return func(sub subject) bool { return sub.isVerified() && san.Match(sub.conn.TLS.PeerCertificates[0]) }
	case !cfg.GetAnyValidatedClientCertificate():
		s.Fail("it names no client", "set san_matcher or any_validated_client_certificate")
	}
	return subject.isVerified
}

func compileEach[Config any](s compile.Scope, list []Config, one func(compile.Scope, Config) predicate) []predicate {
	predicates := make([]predicate, len(list))
	for i, cfg := range list {
		predicates[i] = one(s.Index(i), cfg)
	}
	return predicates
}

func always(subject) bool { return true }

func not(p predicate) predicate { return func(s subject) bool { return !p(s) } }

func anyOf(list []predicate) predicate {
	return func(s subject) bool {
		for _, holds := range list {
			if holds(s) {
				return true
			}
		}
		return false
	}
}

func allOf(list []predicate) predicate {
	return func(s subject) bool {
		for _, holds := range list {
			if !holds(s) {
				return false
			}
		}
		return true
	}
}

package route

import (
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// rewrite returns a request's new host, or its new path without the query. It returns
// false rather than put a credential, which would then be logged, into either.
type rewrite func(req *message.Request) (text string, ok bool)

// pathRewriteConfig is what a RouteAction and a RedirectAction have in common.
type pathRewriteConfig interface {
	GetPrefixRewrite() string
	GetRegexRewrite() *matcherv3.RegexMatchAndSubstitute
	GetPathRewrite() string
}

// compilePathRewrite returns nil if the path stays as it is.
func compilePathRewrite(s compile.Scope, cfg pathRewriteConfig, match *routev3.RouteMatch) rewrite {
	var rewrites []rewrite
	if prefix := cfg.GetPrefixRewrite(); prefix != "" {
		checkPathText(s.Field("prefix_rewrite"), prefix)
		rewrites = append(rewrites, prefixRewrite(prefix, match))
	}
	if regex := cfg.GetRegexRewrite(); regex != nil {
		checkPathText(s.Field("regex_rewrite").Field("substitution"), regex.GetSubstitution())
		rewrites = append(rewrites, regexRewrite(s.Field("regex_rewrite"), regex))
	}
	if text := cfg.GetPathRewrite(); text != "" {
		rewrites = append(rewrites, pathTemplateRewrite(s.Field("path_rewrite"), text))
	}
	if len(rewrites) == 0 {
		return nil
	}
	if len(rewrites) > 1 {
		s.Fail("the path is rewritten in more than one way", "keep one of prefix_rewrite, regex_rewrite and path_rewrite")
	}
	return rewrites[0]
}

// compileRoutePathRewrite adds the rewrite that a redirect cannot have.
func compileRoutePathRewrite(s compile.Scope, cfg *routev3.Route, match *Match) rewrite {
	other := compilePathRewrite(s, cfg.GetRoute(), cfg.GetMatch())
	policy := cfg.GetRoute().GetPathRewritePolicy()
	switch s = s.Field("path_rewrite_policy"); {
	case policy == nil:
		return other
	case other != nil:
		s.Fail("the path is rewritten in more than one way", "remove this, or the route's other rewrite of the path")
	case cfg.GetMatch().GetPathMatchPolicy() == nil:
		s.Fail("the route is not matched by a template, so there are no variables", "set the match's path_match_policy, or use regex_rewrite")
	}
	template := match.template.CompileRewrite(s, policy)
	return func(req *message.Request) (string, bool) { return template.Apply(match.matchedPart(req.Path)) }
}

func prefixRewrite(replacement string, match *routev3.RouteMatch) rewrite {
	if match.GetSafeRegex() != nil || match.GetPathMatchPolicy() != nil || match.GetConnectMatcher() != nil {
		return func(*message.Request) (string, bool) { return replacement, true }
	}
	matched := len(match.GetPrefix() + match.GetPath() + match.GetPathSeparatedPrefix()) // Only one is set.
	return func(req *message.Request) (string, bool) {
		path, _ := req.SplitPath()
		// A filter may have shortened the path since it was matched.
		return replacement + path[min(matched, len(path)):], true
	}
}

// regexRewrite replaces every match in the path.
func regexRewrite(s compile.Scope, cfg *matcherv3.RegexMatchAndSubstitute) rewrite {
	replace := matcher.CompileSubstitution(s, cfg)
	return func(req *message.Request) (string, bool) {
		path, _ := req.SplitPath()
		return replace(path), true
	}
}

func templateRewrite(s compile.Scope, text string) rewrite {
	headeredit.RefuseEnvironment(s, text, "hosts and paths are logged")
	template := format.Compile(s, text)
	return func(req *message.Request) (string, bool) {
		value, credential := template.Header(format.Input{Request: req, Info: req.Info})
		return value, !credential
	}
}

func pathTemplateRewrite(s compile.Scope, text string) rewrite {
	fill := templateRewrite(s, text)
	return func(req *message.Request) (string, bool) {
		path, ok := fill(req)
		if path == "" {
			path, _ = req.SplitPath()
		}
		// A header's value must not start a query or a fragment.
		return path, ok && !strings.ContainsAny(path, "?#")
	}
}

// compileHostRewrite returns nil if the host stays as it is, or is left to the cluster.
func compileHostRewrite(s compile.Scope, cfg *routev3.RouteAction) rewrite {
	switch r := cfg.GetHostRewriteSpecifier().(type) {
	case *routev3.RouteAction_HostRewriteLiteral:
		checkHost(s.Field("host_rewrite_literal"), r.HostRewriteLiteral)
		return func(*message.Request) (string, bool) { return r.HostRewriteLiteral, true }
	case *routev3.RouteAction_HostRewriteHeader:
		name := matcher.LowerASCII(r.HostRewriteHeader)
		return func(req *message.Request) (string, bool) {
			return firstValue(req, name), !req.Header.IsCredential(name)
		}
	case *routev3.RouteAction_HostRewritePathRegex:
		return regexRewrite(s.Field("host_rewrite_path_regex"), r.HostRewritePathRegex)
	case *routev3.RouteAction_HostRewrite:
		return templateRewrite(s.Field("host_rewrite"), r.HostRewrite)
	}
	return nil
}

// firstValue returns a header, or a pseudo-header, that names one thing.
func firstValue(req *message.Request, name string) string {
	value, found := req.Header.Lookup(name)
	if !found {
		value, _ = req.Lookup(name)
	}
	return value
}

// rawQuery returns the query with its "?", if there is one.
func rawQuery(req *message.Request) string {
	path, _ := req.SplitPath()
	return req.Path[len(path):]
}

func isPathText(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r == 0x7f })
}

func hasParentSegment(path string) bool {
	for segment := range strings.SplitSeq(path, "/") {
		if len(segment) <= len("%2e%2e") && strings.ReplaceAll(matcher.LowerASCII(segment), "%2e", ".") == ".." {
			return true
		}
	}
	return false
}

func checkPathText(s compile.Scope, text string) {
	if !isPathText(text) {
		s.Fail("a path cannot hold a space or a control character", "percent-encode it, as in %20")
	}
}

func checkHost(s compile.Scope, host string) {
	if !httpguts.ValidHostHeader(host) {
		s.Failf("write a name or an address and at most a port, with no scheme or path", "%q is not a valid host", host)
	}
}

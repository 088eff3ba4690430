// Package hashpolicy gives a request or a connection the number by which a consistent
// balancer picks its endpoint. The numbers are Envoy's, so the two can share a fleet.
package hashpolicy

import (
	"math/bits"
	"slices"

	"github.com/cespare/xxhash/v2"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.RouteAction_HashPolicy{}, "header", "cookie", "connection_properties", "query_parameter", "filter_state", "terminal"),
		support.Honour(&routev3.RouteAction_HashPolicy_Header{}, "header_name", "regex_rewrite"),
		support.Honour(&routev3.RouteAction_HashPolicy_Cookie{}, "name", "ttl", "path", "attributes"),
		support.Honour(&routev3.RouteAction_HashPolicy_CookieAttribute{}, "name", "value"),
		support.Honour(&routev3.RouteAction_HashPolicy_ConnectionProperties{}, "source_ip"),
		support.Honour(&routev3.RouteAction_HashPolicy_QueryParameter{}, "name"),
		support.Honour(&routev3.RouteAction_HashPolicy_FilterState{}, "key"),
		support.Honour(&typev3.HashPolicy{}, "source_ip", "filter_state"),
		support.Honour(&typev3.HashPolicy_SourceIp{}),
		support.Honour(&typev3.HashPolicy_FilterState{}, "key"),
	}
}

// Policies is a compiled hash_policy list.
type Policies []policy

type policy struct {
	hash func(req *message.Request) (uint64, bool)
	// issued is nil unless a cookie is made for a request that lacks it.
	issued   *cookie
	terminal bool
}

// Hash combines the policies that find something to hash, and returns false if none does.
// The cookies are values of set-cookie for the response.
func (p Policies) Hash(req *message.Request) (hash uint64, ok bool, cookies []string) {
	for i := range p {
		part, found := p[i].hash(req)
		if !found && p[i].issued != nil && req.Info.Conn != nil {
			value, line := p[i].issued.issue(req.Info.Conn)
			part, found, cookies = xxhash.Sum64String(value), true, append(cookies, line)
		}
		if found {
			// The rotation keeps equal parts from cancelling out.
			hash, ok = bits.RotateLeft64(hash, 1)^part, true
		}
		if ok && p[i].terminal {
			break
		}
	}
	return hash, ok, cookies
}

// Compile compiles the policies of a route or a cluster. s is the list's position.
func Compile(s compile.Scope, list []*routev3.RouteAction_HashPolicy) (policies Policies) {
	for i, cfg := range list {
		p := policy{terminal: cfg.GetTerminal()}
		switch {
		case cfg.GetHeader() != nil:
			p.hash = headerHash(s.Index(i).Field("header"), cfg.GetHeader())
		case cfg.GetCookie() != nil:
			name := cfg.GetCookie().GetName()
			p.issued = compileCookie(s.Index(i).Field("cookie"), cfg.GetCookie())
			p.hash = func(req *message.Request) (uint64, bool) {
				value, _ := lookup.Cookie(&req.Header, name)
				return sum(value, value != "")
			}
		case cfg.GetQueryParameter() != nil:
			name := cfg.GetQueryParameter().GetName()
			p.hash = func(req *message.Request) (uint64, bool) { return sum(lookup.Query(req.Path, name)) }
		case cfg.GetFilterState() != nil:
			key := cfg.GetFilterState().GetKey()
			p.hash = func(req *message.Request) (uint64, bool) { return sum(req.Info.State.Lookup(key)) }
		case cfg.GetConnectionProperties().GetSourceIp():
			p.hash = func(req *message.Request) (uint64, bool) { return sourceHash(req.Info) }
		default:
			continue
		}
		policies = append(policies, p)
	}
	return policies
}

// CompileTCP compiles tcp_proxy's list, which has at most one policy. It returns nil for none.
func CompileTCP(list []*typev3.HashPolicy) func(info *message.Info) (uint64, bool) {
	switch {
	case len(list) == 0:
		return nil
	case list[0].GetFilterState() != nil:
		key := list[0].GetFilterState().GetKey()
		return func(info *message.Info) (uint64, bool) { return sum(info.State.Lookup(key)) }
	}
	return sourceHash
}

func sum(text string, found bool) (uint64, bool) { return xxhash.Sum64String(text), found }

func sourceHash(info *message.Info) (uint64, bool) {
	var text [48]byte
	return xxhash.Sum64(info.ClientIP.AppendTo(text[:0])), info.ClientIP.IsValid()
}

// headerHash does not depend on the order of a header's lines.
func headerHash(s compile.Scope, cfg *routev3.RouteAction_HashPolicy_Header) func(*message.Request) (uint64, bool) {
	name, rewrite := matcher.LowerASCII(cfg.GetHeaderName()), matcher.CompileSubstitution(s.Field("regex_rewrite"), cfg.GetRegexRewrite())
	return func(req *message.Request) (hash uint64, found bool) {
		values := make([]string, 0, 4)
		for value := range req.Header.Values(name) {
			values = append(values, rewrite(value))
		}
		if len(values) == 0 {
			pseudo, found := req.Lookup(name)
			return sum(rewrite(pseudo), found)
		}
		slices.Sort(values)
		var digest xxhash.Digest
		for _, value := range values {
			digest.ResetWithSeed(hash)
			_, _ = digest.WriteString(value) // It never fails.
			hash = digest.Sum64()
		}
		return hash, true
	}
}

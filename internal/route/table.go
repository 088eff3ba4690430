// Package route compiles a RouteConfiguration into an immutable table. Matching a request
// yields an [Entry] in which everything inherited from the levels above is already merged.
package route

import (
	"strings"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
)

// Table is a compiled RouteConfiguration. It is safe for concurrent use.
type Table struct {
	hosts      hostIndex
	ignorePort bool
	// hostHeader, if not empty, picks the virtual host in the authority's place.
	hostHeader   string
	internalOnly []string
	// top is what a virtual host that is discovered later is compiled under.
	settings settings
	top      inherited
}

// For makes a table that never changes an [extension.RouteSource].
func (t *Table) For(*message.Request) extension.RouteTable { return t }

// Match returns the request's *[Entry], or nil.
func (t *Table) Match(req *message.Request) message.Route {
	authority := req.Authority
	if t.hostHeader != "" {
		var found bool
		if authority, found = req.Header.Lookup(t.hostHeader); !found {
			return nil
		}
	}
	if t.ignorePort {
		authority, _ = splitPort(authority)
	}
	host := t.hosts.find(authority)
	if host == nil {
		return nil
	}
	if host.needsTLS(req) {
		return host.tlsRedirect
	}
	rules := host.rules
	if host.tree != nil {
		rules, _ = host.tree.Match(unified.Data{Request: req})
	}
	if rule := rules.first(req); rule != nil {
		return rule.pick(req)
	}
	return nil
}

// InternalOnlyHeaders returns, in lower case, the headers that external requests must lose.
func (t *Table) InternalOnlyHeaders() []string { return t.internalOnly }

type virtualHost struct {
	rules *ruleIndex
	// tree, if not nil, picks the rules to try.
	tree *unified.Matcher[*ruleIndex]
	// tlsRedirect answers plaintext requests. It is nil if they are welcome.
	tlsRedirect       *Entry
	internalPlaintext bool
}

func (h *virtualHost) needsTLS(req *message.Request) bool {
	if h.tlsRedirect == nil || (h.internalPlaintext && req.Info.Internal) {
		return false
	}
	return req.Header.Get("x-forwarded-proto") != "https"
}

// rule is one configured route. It has either one entry or a choice of them.
type rule struct {
	match  *Match
	entry  *Entry
	choose func(*message.Request) *Entry
}

func (r *rule) pick(req *message.Request) *Entry {
	if r.choose != nil {
		return r.choose(req)
	}
	return r.entry
}

// splitPort leaves the colon with the port, and an IPv6 address in its brackets.
func splitPort(authority string) (host, port string) {
	colon := strings.LastIndexByte(authority, ':')
	if colon < 0 || colon < strings.LastIndexByte(authority, ']') {
		return authority, ""
	}
	return authority[:colon], authority[colon:]
}

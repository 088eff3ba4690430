package jwtauthn

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const defaultParam = "access_token"

type locationKind uint8

const (
	inHeader locationKind = iota
	inParam
	inCookie
)

// location is a part of a request that may hold a token.
type location struct {
	kind locationKind
	name string
	// prefix comes before the token in a header's value.
	prefix string
}

func compileLocations(s compile.Scope, cfg *jwtv3.JwtProvider) []location {
	var locations []location
	for i, header := range cfg.GetFromHeaders() {
		name := compile.HeaderName(s.Field("from_headers").Index(i).Field("name"), header.GetName())
		locations = append(locations, location{inHeader, name, header.GetValuePrefix()})
	}
	for _, name := range cfg.GetFromParams() {
		locations = append(locations, location{kind: inParam, name: name})
	}
	for _, name := range cfg.GetFromCookies() {
		locations = append(locations, location{kind: inCookie, name: name})
	}
	if len(locations) == 0 {
		return []location{{inHeader, "authorization", "Bearer "}, {kind: inParam, name: defaultParam}}
	}
	return locations
}

// tokenPlaces says what access logs must hide.
func tokenPlaces(locations []location) (places format.TokenPlaces) {
	for _, l := range locations {
		switch l.kind {
		case inHeader:
			places.Headers = append(places.Headers, l.name)
		case inParam:
			places.Params = append(places.Params, l.name)
		case inCookie:
			places.Headers = append(places.Headers, "cookie", "set-cookie")
		}
	}
	return places
}

// site is a location with the providers whose tokens belong there.
type site struct {
	location
	providers []*provider
	// isTokenField applies to a header's site.
	isTokenField func(message.Field) bool
}

// sitesOf lists the providers' locations in Envoy's order.
func sitesOf(providers ...*provider) []*site {
	var sites []*site
	for _, p := range providers {
		for _, l := range p.locations {
			i := slices.IndexFunc(sites, func(s *site) bool { return s.location == l })
			if i < 0 {
				i, sites = len(sites), append(sites, &site{location: l, isTokenField: sentByClient(l.name)})
			}
			sites[i].providers = append(sites[i].providers, p)
		}
	}
	slices.SortFunc(sites, func(a, b *site) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.name+a.prefix, b.name+b.prefix))
	})
	return sites
}

// providerFor prefers a provider that names the token's issuer to one that accepts any.
func (s *site) providerFor(t *token) *provider {
	for _, issuer := range [...]string{t.issuer, ""} {
		if i := slices.IndexFunc(s.providers, func(p *provider) bool { return p.issuer == issuer }); i >= 0 {
			return s.providers[i]
		}
	}
	return nil
}

// found is a token's text and where it was.
type found struct {
	text string
	site *site
}

// findTokens appends every token in req, so that none reaches the upstream unchecked.
func findTokens(tokens []found, req *message.Request, sites []*site) []found {
	for _, s := range sites {
		switch s.kind {
		case inHeader:
			for _, field := range req.Header.Fields() {
				// What the proxy injected says nothing of who the client is.
				if field.Name != s.name || field.Secrecy == message.Credential {
					continue
				}
				if text, ok := afterPrefix(field.Value, s.prefix); ok {
					tokens = append(tokens, found{text, s})
				}
			}
		case inParam:
			_, query := req.SplitPath()
			for pair := range strings.SplitSeq(query, "&") {
				if name, value, _ := strings.Cut(pair, "="); pair != "" && unescape(name) == s.name {
					tokens = append(tokens, found{unescape(value), s})
				}
			}
		case inCookie:
			if text, ok := cookie(&req.Header, s.name); ok {
				tokens = append(tokens, found{text, s})
			}
		}
	}
	return tokens
}

// afterPrefix finds the prefix anywhere in the value, and skips what cannot start a token.
func afterPrefix(value, prefix string) (string, bool) {
	if prefix == "" {
		return value, true
	}
	_, rest, ok := strings.Cut(value, prefix)
	return strings.TrimLeftFunc(rest, func(c rune) bool {
		isAlphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		return !isAlphanumeric && c != '-' && c != '_' && c != '.'
	}), ok
}

// cookie returns the first of a name, which browsers make the one with the longest path.
func cookie(header *message.Header, name string) (string, bool) {
	for line := range header.Values("cookie") {
		for pair := range strings.SplitSeq(line, ";") {
			if key, value, ok := strings.Cut(strings.Trim(pair, " \t"), "="); ok && key == name {
				if len(value) >= 2 && value[0] == '"' && value[len(value)-1] == '"' {
					value = value[1 : len(value)-1]
				}
				return value, true
			}
		}
	}
	return "", false
}

func unescape(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}

// remove takes the site's tokens out of req. Cookies stay, as in Envoy.
func (s *site) remove(req *message.Request) {
	switch s.kind {
	case inHeader:
		req.Header.DelFunc(s.isTokenField)
	case inParam:
		req.Path = withoutParams(req.Path, func(name string) bool { return name == s.name })
	case inCookie:
	}
}

// withoutParams leaves the other parameters byte for byte as they were.
func withoutParams(target string, drop func(name string) bool) string {
	path, query, hasQuery := strings.Cut(target, "?")
	if !hasQuery {
		return target
	}
	kept := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return drop(unescape(name))
	})
	if len(kept) == 0 {
		return path
	}
	return path + "?" + strings.Join(kept, "&")
}

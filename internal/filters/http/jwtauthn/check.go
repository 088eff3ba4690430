package jwtauthn

import (
	"slices"

	"github.com/sendling/sendling/internal/message"
)

// maxTokens bounds the signatures that one request can have checked for one requirement.
const maxTokens = 16

// tokenCheck is the requirement that the tokens at some sites be good.
type tokenCheck struct {
	sites []*site
	// only is the provider of every token. If it is nil, a token's issuer chooses.
	only *provider
	// audiences, if any, take the place of the provider's.
	audiences audiences
	tolerance tolerance
	// statusHeader, if any, lets the claims of a failed token through, and marks them.
	statusHeader string
}

// check takes the tokens last to first, as Envoy does. Without tolerance the first fault
// ends it; with any, all are tried and the last verdict stands.
func (c *tokenCheck) check(req *message.Request) (result outcome) {
	var room [4]found
	tokens := findTokens(room[:0], req, c.sites)
	switch {
	case len(tokens) == 0:
		result.status = c.fail(req, c.only, statusMissing)
	case len(tokens) > maxTokens:
		result.status = c.fail(req, c.only, statusTooManyTokens)
	default:
		for _, candidate := range slices.Backward(tokens) {
			next := c.checkToken(req, candidate)
			result = outcome{next.status, result.reroute || next.reroute}
			if result.status != statusOK && c.tolerance == tolerateNothing {
				break
			}
		}
	}
	result.status = c.tolerance.apply(result.status)
	return result
}

func (c *tokenCheck) checkToken(req *message.Request, candidate found) outcome {
	p, good, verdict := c.verify(req, candidate)
	if verdict != statusOK {
		result := outcome{status: c.fail(req, p, verdict)}
		if c.statusHeader != "" {
			result.reroute = passUnverified(req, p, candidate)
		}
		return result
	}
	if !p.outputs.forward {
		candidate.site.remove(req)
	}
	good.rendered.apply(req)
	return outcome{reroute: good.rendered.reroute}
}

// verify returns no provider if the token is too broken, or too foreign, to have one.
func (c *tokenCheck) verify(req *message.Request, candidate found) (p *provider, good *accepted, verdict status) {
	var parsed *token
	if p = c.only; p == nil {
		if p, parsed, verdict = identify(candidate); p == nil {
			return nil, nil, verdict
		}
	}
	allowed := c.audiences
	if len(allowed) == 0 {
		allowed = p.audiences
	}
	good, verdict = p.verify(req, candidate.text, parsed, allowed)
	return p, good, verdict
}

// identify finds a token's provider by its issuer. It parses only what no provider has cached.
func identify(candidate found) (p *provider, parsed *token, verdict status) {
	for _, holder := range candidate.site.providers {
		if known := holder.cache.lookup(candidate.text); known != nil {
			return candidate.site.providerFor(known.token), nil, statusOK
		}
	}
	if parsed, verdict = parseToken(candidate.text); verdict != statusOK {
		return nil, nil, verdict
	}
	if p = candidate.site.providerFor(parsed); p == nil {
		return nil, nil, statusUnknownIssuer
	}
	return p, parsed, statusOK
}

func (c *tokenCheck) fail(req *message.Request, p *provider, why status) status {
	if p != nil {
		p.outputs.recordFailure(req, why)
	}
	if c.statusHeader != "" && why != statusMissing {
		// Vouched, so that no later filter strips the mark and leaves the claims.
		req.Header.SetField(message.Field{Name: c.statusHeader, Value: "false", Vouched: true})
	}
	return why
}

// passUnverified leaves the token in place, for whoever does verify it.
func passUnverified(req *message.Request, p *provider, candidate found) (reroute bool) {
	parsed, verdict := parseToken(candidate.text)
	if verdict != statusOK {
		return false
	}
	if p == nil {
		p = candidate.site.providers[0]
	}
	claims := p.outputs.unverified(parsed)
	claims.apply(req)
	return claims.reroute
}

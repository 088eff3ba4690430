package jwtauthn

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const defaultStatusHeader = "x-jwt-signature-verified"

// requirement judges a request, and applies the outputs of the tokens that it accepts.
type requirement interface {
	check(req *message.Request) outcome
}

type outcome struct {
	status status
	// reroute is true if an output asks for the route to be chosen again.
	reroute bool
}

type nothingRequired struct{}

func (nothingRequired) check(*message.Request) outcome { return outcome{} }

type allOf []requirement

func (a allOf) check(req *message.Request) (result outcome) {
	for _, member := range a {
		next := member.check(req)
		if result = (outcome{next.status, result.reroute || next.reroute}); result.status != statusOK {
			break
		}
	}
	return result
}

type anyOf struct {
	members   []requirement
	tolerance tolerance
}

// check reports the last real fault if every member fails, since a token that is missing
// or of another issuer was probably meant for another member.
func (a *anyOf) check(req *message.Request) outcome {
	result := outcome{status: statusMissing}
	for _, member := range a.members {
		next := member.check(req)
		result.reroute = result.reroute || next.reroute
		if result.status == statusMissing || next.status != statusMissing && next.status != statusUnknownIssuer {
			result.status = next.status
		}
		if next.status == statusOK {
			break
		}
	}
	result.status = a.tolerance.apply(result.status)
	return result
}

// tolerance is which failures pass all the same. Each includes the one before.
type tolerance uint8

const (
	tolerateNothing tolerance = iota
	tolerateMissing
	tolerateFailed
)

func (t tolerance) apply(verdict status) status {
	if t == tolerateFailed || t == tolerateMissing && verdict == statusMissing {
		return statusOK
	}
	return verdict
}

type requirementCompiler struct {
	providers []*provider
	// statusHeaders gathers the headers that mark claims as unverified.
	statusHeaders []string
}

func (c *requirementCompiler) compile(s compile.Scope, cfg *jwtv3.JwtRequirement) requirement {
	switch kind := cfg.GetRequiresType().(type) {
	case *jwtv3.JwtRequirement_ProviderName:
		return c.fromProvider(s, kind.ProviderName, nil)
	case *jwtv3.JwtRequirement_ProviderAndAudiences:
		with := kind.ProviderAndAudiences
		return c.fromProvider(s.Field("provider_and_audiences"), with.GetProviderName(), with.GetAudiences())
	case *jwtv3.JwtRequirement_RequiresAny:
		return c.anyOf(s.Field("requires_any").Field("requirements"), kind.RequiresAny.GetRequirements())
	case *jwtv3.JwtRequirement_RequiresAll:
		var all allOf
		for i, member := range kind.RequiresAll.GetRequirements() {
			all = append(all, c.compile(s.Field("requires_all").Field("requirements").Index(i), member))
		}
		return all
	case *jwtv3.JwtRequirement_AllowMissing:
		return c.fromAnyProvider(tolerateMissing)
	case *jwtv3.JwtRequirement_AllowMissingOrFailed:
		return c.fromAnyProvider(tolerateFailed)
	case *jwtv3.JwtRequirement_ExtractOnlyWithoutValidation:
		return c.extractOnly(s.Field("extract_only_without_validation"), kind.ExtractOnlyWithoutValidation)
	}
	return nothingRequired{}
}

func (c *requirementCompiler) fromProvider(s compile.Scope, name string, override []string) requirement {
	i := slices.IndexFunc(c.providers, func(p *provider) bool { return p.name == name })
	if i < 0 {
		var names []string
		for _, p := range c.providers {
			names = append(names, p.name)
		}
		s.Field("provider_name").Failf(fmt.Sprintf("add it to providers, or name one of [%s]", strings.Join(names, ",")),
			"provider %q is not defined", name)
		return new(anyOf)
	}
	return &tokenCheck{sites: sitesOf(c.providers[i]), only: c.providers[i], audiences: compileAudiences(override)}
}

func (c *requirementCompiler) fromAnyProvider(t tolerance) *tokenCheck {
	check := &tokenCheck{sites: sitesOf(c.providers...), tolerance: t}
	if len(c.providers) == 1 {
		check.only = c.providers[0]
	}
	return check
}

// anyOf makes allow_missing and allow_missing_or_failed soften the other members' verdict.
func (c *requirementCompiler) anyOf(s compile.Scope, members []*jwtv3.JwtRequirement) requirement {
	group := new(anyOf)
	for i, member := range members {
		switch member.GetRequiresType().(type) {
		case *jwtv3.JwtRequirement_AllowMissing:
			group.tolerance = max(group.tolerance, tolerateMissing)
		case *jwtv3.JwtRequirement_AllowMissingOrFailed:
			group.tolerance = tolerateFailed
		default:
			group.members = append(group.members, c.compile(s.Index(i), member))
		}
	}
	if len(group.members) == 0 {
		return c.fromAnyProvider(group.tolerance)
	}
	return group
}

func (c *requirementCompiler) extractOnly(s compile.Scope, cfg *jwtv3.ExtractOnlyWithoutValidation) requirement {
	check := c.fromAnyProvider(tolerateFailed)
	check.statusHeader = compileOutputHeader(
		s.Field("verification_status_header"), cmp.Or(cfg.GetVerificationStatusHeader(), defaultStatusHeader))
	c.statusHeaders = append(c.statusHeaders, check.statusHeader)
	s.Warn(fmt.Sprintf("anyone can forge the claim headers here; they come with %s: false when they are not verified", check.statusHeader))
	return check
}

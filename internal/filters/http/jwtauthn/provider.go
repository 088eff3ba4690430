package jwtauthn

import (
	"cmp"
	"math"
	"slices"
	"sync/atomic"
	"time"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

const defaultSkewSeconds = 60

// provider is one issuer of tokens: where they are found, what makes them good, and what
// is done with them.
type provider struct {
	name      string
	locations []location
	// issuer is empty, and audiences and subjects are nil, to accept any.
	issuer    string
	audiences audiences
	subjects  matcher.String
	// skew and maxLifetime are in seconds. maxLifetime applies only with mustExpire.
	skew, maxLifetime float64
	mustExpire        bool

	keys     *jwks.Source
	cache    *tokenCache
	outputs  outputs
	counters *counters
	// lastHead is that of the last token that was verified.
	lastHead atomic.Pointer[head]
}

func compileProvider(ctx extension.Context, name, policy string, cfg *jwtv3.JwtProvider, counters *counters) *provider {
	p := &provider{
		name:        name,
		locations:   compileLocations(ctx.Scope, cfg),
		issuer:      cfg.GetIssuer(),
		audiences:   compileAudiences(cfg.GetAudiences()),
		skew:        float64(cmp.Or(cfg.GetClockSkewSeconds(), defaultSkewSeconds)),
		maxLifetime: math.Inf(1),
		mustExpire:  cfg.GetRequireExpiration(),
		cache:       newTokenCache(cfg.GetJwtCacheConfig()),
		outputs:     compileOutputs(ctx.Scope, cfg),
		counters:    counters,
	}
	if cfg.GetSubjects() != nil {
		p.subjects = matcher.CompileString(ctx.Scope.Field("subjects"), cfg.GetSubjects())
	}
	if cfg.GetMaxLifetime() != nil {
		p.mustExpire, p.maxLifetime = true, cfg.GetMaxLifetime().AsDuration().Seconds()
	}
	switch {
	case cfg.GetRemoteJwks() != nil:
		p.keys = ctx.KeySets.Remote(ctx.Scope.Field("remote_jwks"), cfg.GetRemoteJwks(), counters.fetches)
	case cfg.GetLocalJwks() != nil:
		p.keys = ctx.KeySets.Local(ctx.Scope.Field("local_jwks"), cfg.GetLocalJwks(),
			jwks.Provider{Chain: ctx.Chain, Filter: ctx.FilterName, Issuer: p.issuer, Policy: policy})
	}
	return p
}

// audiences are those that a token must have one of, in canonical form.
type audiences []string

func compileAudiences(configured []string) audiences {
	var allowed audiences
	for _, audience := range configured {
		allowed = append(allowed, canonicalAudience(audience))
	}
	return allowed
}

func (a audiences) admit(t *token) bool {
	return len(a) == 0 || slices.ContainsFunc(t.audiences, func(audience string) bool { return slices.Contains(a, audience) })
}

func (p *provider) acceptsIssuer(t *token) bool { return p.issuer == "" || p.issuer == t.issuer }

// verify judges a token's text. parsed is that text parsed, or nil if nobody needed that yet.
//
// A cached token skips only parsing and the signature, and only while the key set that
// verified it is current, so the cache admits nothing that a fresh check would refuse.
func (p *provider) verify(req *message.Request, text string, parsed *token, allowed audiences) (*accepted, status) {
	now := time.Now()
	keys := p.keys.Keys(now)
	if known := p.cache.lookup(text); known != nil && known.keys == keys {
		p.counters.cacheHit.Inc()
		return known, p.checkClaims(known.token, allowed, now)
	}
	p.counters.cacheMiss.Inc()

	var verdict status
	if parsed == nil {
		if parsed, verdict = parseTokenAfter(p.lastHead.Load(), text); verdict != statusOK {
			return nil, verdict
		}
	}
	if verdict = p.checkClaims(parsed, allowed, now); verdict != statusOK {
		return nil, verdict
	}
	verdict = parsed.verifySignature(keys)
	if verdict != statusOK && keys != nil && parsed.kid != "" && !keys.Has(parsed.kid) {
		if newer := p.keys.Refetch(req, parsed.kid); newer != keys {
			keys, verdict = newer, parsed.verifySignature(newer)
		}
	}
	if verdict != statusOK {
		return nil, verdict
	}
	// RFC 7515 has a token refused if it marks an extension as critical, as we know none.
	if _, critical := parsed.header.GetFields()["crit"]; critical {
		return nil, statusVerificationFailed
	}
	if p.lastHead.Load() != parsed.head {
		p.lastHead.Store(parsed.head)
	}
	good := &accepted{token: parsed, keys: keys, rendered: p.outputs.render(parsed)}
	p.cache.insert(text, good)
	return good, statusOK
}

func (p *provider) checkClaims(t *token, allowed audiences, now time.Time) status {
	seconds := float64(now.Unix())
	remaining := t.expires - seconds - float64(now.Nanosecond())/1e9
	switch {
	case !p.acceptsIssuer(t):
		return statusUnknownIssuer
	case seconds+p.skew < math.Floor(t.notBefore):
		return statusNotYetValid
	case t.expires != 0 && seconds > t.expires+p.skew:
		return statusExpired
	case !allowed.admit(t):
		return statusAudienceNotAllowed
	case p.subjects != nil && !p.subjects(t.subject), p.mustExpire && (t.expires == 0 || remaining >= p.maxLifetime):
		return statusVerificationFailed
	}
	return statusOK
}

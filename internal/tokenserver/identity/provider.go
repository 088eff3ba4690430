package identity

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/source"
)

// clockSkew is how early a token may be used. It may never be used late.
const clockSkew = time.Minute

var errOtherIssuer = errors.New("it is not a JWT of any configured issuer")

// Provider verifies the JWTs of one issuer.
type Provider struct {
	// Input is the source of its keys, or of the CA with which it fetches them. It may be nil.
	Input *source.Feed

	issuer string
	parser *jwt.Parser
	// remote is nil if Input gives the keys, and parsed then holds the last that made sense.
	remote *remoteKeys
	parsed atomic.Pointer[jwks.Set]
}

// CompileProvider takes over the keys that previous, which may be nil, has fetched from the same place.
func CompileProvider(s compile.Scope, set *source.Set, name string, cfg *sdsv1.JwtProvider, previous *Provider) *Provider {
	if len(cfg.GetAudiences()) == 0 || slices.Contains(cfg.GetAudiences(), "") {
		s.Field("audiences").Fail("an audience is required, or a token meant for any other service would be accepted",
			"list those that callers ask for, as in [sendling-sds]")
	}
	p := &Provider{issuer: cfg.GetIssuer(), parser: jwt.NewParser(
		jwt.WithAudience(cfg.GetAudiences()...), jwt.WithExpirationRequired(), jwt.WithLeeway(clockSkew), jwt.WithJSONNumber(),
	)}
	label := "jwt_providers." + name
	if cfg.GetKeys() != nil {
		if cfg.GetCa() != nil {
			s.Field("ca").Fail("with keys, nothing is fetched", "remove it")
		}
		p.Input = source.Expect(s.Field("keys"), set.Inline(s.Field("keys"), label+".keys", cfg.GetKeys()), source.Text)
		return p
	}
	if cfg.GetCa() != nil {
		p.Input = set.InlineBundle(s.Field("ca"), label+".ca", cfg.GetCa())
	}
	switch {
	case p.issuer == "":
		s.Field("issuer").Fail("no issuer is given", "give the tokens' iss claim")
	case cfg.GetJwksUrl() != "":
		if err := checkKeyURL(cfg.GetJwksUrl()); err != nil {
			s.Field("jwks_url").Fail(err.Error(), "give the https:// URL of the key set")
		}
	default:
		if err := checkKeyURL(p.issuer); err != nil {
			s.Field("issuer").Fail("keys cannot be discovered here: "+err.Error(), "give jwks_url or keys as well")
		}
	}
	origin := keyOrigin{issuer: p.issuer, url: cfg.GetJwksUrl()}
	if previous != nil && previous.remote != nil && previous.remote.origin == origin {
		p.remote = previous.remote
	} else {
		p.remote = newRemoteKeys(origin, s.Log().With("jwt_provider", name))
	}
	return p
}

func (p *Provider) verify(ctx context.Context, text string) (jwt.MapClaims, error) {
	claims := jwt.MapClaims{}
	var keyless error
	_, err := p.parser.ParseWithClaims(text, claims, func(token *jwt.Token) (any, error) {
		var candidates jwt.VerificationKeySet
		candidates, keyless = p.candidates(ctx, token)
		return candidates, keyless
	})
	switch {
	case keyless != nil:
		return nil, keyless
	case errors.Is(err, jwt.ErrTokenMalformed):
		// The parser's words may quote the token.
		return nil, errOtherIssuer
	case err != nil:
		return nil, err
	}
	if end, _ := claims.GetExpirationTime(); !time.Now().Before(end.Time) {
		return nil, jwt.ErrTokenExpired
	}
	return claims, nil
}

func (p *Provider) candidates(ctx context.Context, token *jwt.Token) (candidates jwt.VerificationKeySet, err error) {
	if issuer, _ := token.Claims.GetIssuer(); p.issuer != "" && issuer != p.issuer {
		return candidates, errOtherIssuer
	}
	kid, _ := token.Header["kid"].(string)
	keys, err := p.keys(ctx, kid)
	if err != nil {
		return candidates, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	for key := range keys.Candidates(token.Method.Alg(), kid) {
		candidates.Keys = append(candidates.Keys, key)
	}
	if len(candidates.Keys) == 0 {
		return candidates, errors.New("no key fits its kid and alg")
	}
	return candidates, nil
}

func (p *Provider) keys(ctx context.Context, kid string) (*jwks.Set, error) {
	if p.remote != nil {
		return p.remote.get(ctx, kid, p.Input)
	}
	value, err := p.Input.Need()
	if err != nil {
		return nil, err
	}
	last := p.parsed.Load()
	keys, err := jwks.Parse([]byte(value.Text()), last)
	if err == nil {
		p.parsed.Store(keys)
	} else if last != nil {
		return last, nil
	}
	return keys, err
}

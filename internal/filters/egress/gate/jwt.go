package gate

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"github.com/golang-jwt/jwt/v5"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/oidc"
)

var errOtherClaims = errors.New("its subject or claims are not those of any caller")

type jwtCaller struct {
	name     string
	verifier *oidc.Verifier
	claims   []claimRule
}

type claimRule struct {
	name   string
	wanted *regexp.Regexp
}

func compileJWTCaller(ctx extension.Context, name string, cfg *egressv1.JwtCaller, keys keyCache) *jwtCaller {
	oidc.CheckAudiences(ctx.Scope.Field("audience"), cfg.GetAudience(), "sendling")
	c := &jwtCaller{name: name, verifier: oidc.NewVerifier(cfg.GetIssuer(), cfg.GetAudience(), compileKeys(ctx, cfg, keys))}
	if cfg.GetSubject() != "" {
		c.claims = append(c.claims, claimRule{"sub", wildcard(cfg.GetSubject(), `.*`)})
	}
	for claim, pattern := range cfg.GetClaims() {
		c.claims = append(c.claims, claimRule{claim, compilePattern(ctx.Scope.Field("claims").Key(claim), pattern, `.*`)})
	}
	if c.claims == nil {
		ctx.Fail("it would match everyone who can get a token from this issuer", `give subject or claims; subject: "*" does mean everyone`)
	}
	return c
}

func compileKeys(ctx extension.Context, cfg *egressv1.JwtCaller, cache keyCache) oidc.Keys {
	if name := cfg.GetJwksSecret(); name != "" {
		if cfg.GetJwksUrl() != "" || cfg.GetCaSecret() != "" {
			ctx.Field("jwks_secret").Fail("with these keys, nothing is fetched", "remove jwks_url and ca_secret")
		}
		handle := ctx.Secrets.Token(ctx.Scope.Field("jwks_secret"), &tlsv3.SdsSecretConfig{Name: name})
		return oidc.LocalKeys(func() (string, error) {
			if text, ok := handle.Load(); ok {
				return text.Value(), nil
			}
			return "", fmt.Errorf("secret %q has no value", name)
		})
	}
	origin := oidc.Origin{Issuer: cfg.GetIssuer(), URL: cfg.GetJwksUrl()}
	origin.Check(ctx.Scope, "jwks_secret")
	remote := cache.acquire(ctx, keyPlace{origin, cfg.GetCaSecret()})
	ctx.KeySets.List(ctx.Scope, remote.Overview)
	roots := compileRoots(ctx.Field("ca_secret"), cfg.GetCaSecret())
	remote.Keep(ctx.Scope, roots)
	return func(ctx context.Context, kid string) (*jwks.Set, error) { return remote.Get(ctx, kid, roots) }
}

func compileRoots(ctx extension.Context, name string) oidc.Roots {
	if name == "" {
		return nil
	}
	handle := ctx.Secrets.Trust(ctx.Scope, &tlsv3.SdsSecretConfig{Name: name})
	return func() (*x509.CertPool, error) {
		if trust, ok := handle.Load(); ok && trust.Roots != nil {
			return trust.Roots, nil
		}
		return nil, fmt.Errorf("secret %q gives no CAs", name)
	}
}

// keyCache lets fetched keys outlive a reload, which may come while their issuer is down.
// Like all compiling and releasing, it is used under the configuration's lock.
type keyCache map[keyPlace]*heldKeys

type keyPlace struct {
	origin   oidc.Origin
	caSecret string
}

type heldKeys struct {
	keys    *oidc.RemoteKeys
	holders int
}

func (c keyCache) acquire(ctx extension.Context, place keyPlace) *oidc.RemoteKeys {
	held := c[place]
	if held == nil {
		held = &heldKeys{keys: oidc.NewRemoteKeys(place.origin, ctx.Log().With("component", "egress", "issuer", place.origin.Issuer))}
		c[place] = held
	}
	held.holders++
	ctx.OnRelease(func() {
		if held.holders--; held.holders == 0 {
			delete(c, place)
		}
	})
	return held.keys
}

// identifyJWT returns the caller that user names if the token fits it, and else the first that it fits.
func identifyJWT(req *message.Request, known []*jwtCaller, user, token string) (caller, error) {
	if i := slices.IndexFunc(known, func(c *jwtCaller) bool { return c.name == user }); i > 0 {
		known = slices.Concat(known[i:i+1], known[:i], known[i+1:])
	}
	var errs []error
	for _, c := range known {
		found, err := c.verify(req.Context(), token)
		if err == nil {
			return found, nil
		}
		if !errors.Is(err, oidc.ErrOtherIssuer) {
			errs = append(errs, err)
		}
	}
	if errs == nil {
		return caller{}, oidc.ErrOtherIssuer
	}
	return caller{}, errors.Join(errs...)
}

func (c *jwtCaller) verify(ctx context.Context, token string) (caller, error) {
	claims, err := c.verifier.Verify(ctx, token)
	if err != nil {
		return caller{}, err
	}
	for _, rule := range c.claims {
		if !oidc.ClaimMatches(claims[rule.name], rule.wanted) {
			return caller{}, errOtherClaims
		}
	}
	end, err := claims.GetExpirationTime()
	if err != nil {
		return caller{}, err
	}
	return caller{c.name, end.Time}, nil
}

// describeJWTError uses fixed words, since a stranger reads them.
func describeJWTError(err error) string {
	for _, known := range []error{errOtherClaims, jwt.ErrTokenExpired, jwt.ErrTokenNotValidYet, jwt.ErrTokenInvalidAudience, jwt.ErrTokenRequiredClaimMissing} {
		if errors.Is(err, known) {
			return known.Error()
		}
	}
	return "its signature does not verify"
}

package identity

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/oidc"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// bearerPatience bounds the wait for an issuer or the API server, behind other callers too.
const bearerPatience = 10 * time.Second

// Verifier judges evidence by one configuration. It is safe for concurrent use.
type Verifier struct {
	// ClientCAs are by listener.
	ClientCAs map[string]*ClientCA
	Providers map[string]*Provider
	// Review returns the NAMESPACE/NAME of a token's service account. It is nil if no tokens are reviewed.
	Review func(ctx context.Context, token string) (string, error)
	// BearerRules is the same in successive verifiers that judge bearer tokens alike. It is never zero.
	BearerRules int
}

// Verify fails if any credential that it has the means to judge is bad, and ignores the others.
// It asks nobody about a bearer token that the same rules accepted before. Its errors quote no token.
func (v *Verifier) Verify(ctx context.Context, shown Evidence, before Identity) (Identity, error) {
	id := Identity{Process: shown.Process}
	if ca := v.ClientCAs[shown.Listener]; ca != nil && len(shown.Chain) > 0 {
		if err := ca.verify(shown.Chain, &id); err != nil {
			return id, &CertificateError{err}
		}
	}
	if shown.Bearer == "" || len(v.Providers) == 0 && v.Review == nil {
		return id, nil
	}
	if before.bearerRules != v.BearerRules {
		before = Identity{}
		if err := v.verifyBearer(ctx, shown.Bearer, &before); err != nil {
			return id, fmt.Errorf("bearer token: %w", err)
		}
		before.bearerExpires = before.Expires
	}
	id.Claims, id.ServiceAccount, id.bearerRules, id.bearerExpires = before.Claims, before.ServiceAccount, v.BearerRules, before.bearerExpires
	id.endBy(id.bearerExpires)
	return id, nil
}

func (v *Verifier) verifyBearer(ctx context.Context, token string, id *Identity) error {
	ctx, cancel := context.WithTimeout(ctx, bearerPatience)
	defer cancel()
	var refusals []error
	for name, provider := range v.Providers {
		claims, err := provider.verifier.Verify(ctx, token)
		if err == nil {
			if id.Claims == nil {
				id.Claims = make(map[string]jwt.MapClaims)
			}
			id.Claims[name] = claims
			end, _ := claims.GetExpirationTime()
			id.endBy(end.Time)
		} else if !errors.Is(err, oidc.ErrOtherIssuer) {
			refusals = append(refusals, fmt.Errorf("provider %q: %w", name, err))
		}
	}
	// Another issuer's token is not shown to Kubernetes.
	if id.Claims == nil && v.Review != nil {
		account, err := v.Review(ctx, token)
		if err != nil {
			return errors.Join(append(refusals, err)...)
		}
		id.ServiceAccount = account
		id.endBy(tokentext.Expiry(token))
	}
	switch {
	case id.Claims != nil || id.ServiceAccount != "":
		return nil
	case refusals == nil:
		return oidc.ErrOtherIssuer
	}
	return errors.Join(refusals...)
}

package demo

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
)

// identityProvider signs callers' JWTs and publishes its key.
type identityProvider struct{ key *ecdsa.PrivateKey }

const keyID = "demo"

func newIdentityProvider() (*identityProvider, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return &identityProvider{key}, err
}

func (p *identityProvider) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: &p.key.PublicKey, KeyID: keyID}}})
}

func (p *identityProvider) issue(subject string) (string, error) {
	token := jwt.NewWithClaims(jwt.SigningMethodES256, jwt.RegisteredClaims{
		Issuer:    "demo-idp",
		Subject:   subject,
		Audience:  jwt.ClaimStrings{"gateway"},
		ExpiresAt: jwt.NewNumericDate(time.Now().Add(24 * time.Hour)),
	})
	token.Header["kid"] = keyID
	return token.SignedString(p.key)
}

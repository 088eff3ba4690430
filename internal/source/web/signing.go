package web

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/source"
)

const (
	assertionLife = 5 * time.Minute
	// clockAllowance backdates a JWT, for a server whose clock is behind ours.
	clockAllowance = time.Minute
)

// assertion is a JWT that is signed anew for each request.
type assertion struct {
	// certificate may be nil.
	key, certificate          *source.Feed
	keyID, algorithm          string
	issuer, subject, audience string
}

func compileAssertion(c source.Context, cfg *secretsv1.SignedJwt, clientID, tokenURL string) *assertion {
	a := &assertion{
		key: c.Field("key").Text(cfg.GetKey()), keyID: cfg.GetKeyId(), algorithm: cfg.GetAlgorithm(),
		issuer:   cmp.Or(cfg.GetIssuer(), clientID),
		subject:  cmp.Or(cfg.GetSubject(), clientID, cfg.GetIssuer()),
		audience: cmp.Or(cfg.GetAudience(), tokenURL),
	}
	if cfg.GetCertificate() != nil {
		a.certificate = c.Field("certificate").Text(cfg.GetCertificate())
	}
	known := []string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"}
	if a.algorithm != "" && !slices.Contains(known, a.algorithm) {
		c.Field("algorithm").Failf("use one of "+strings.Join(known, ", "), "%q is not an algorithm for a private key", a.algorithm)
	}
	return a
}

func (a *assertion) sign() (string, error) {
	key, err := keyFrom(a.key)
	if err != nil {
		return "", err
	}
	header := map[string]string{"kid": a.keyID}
	if a.certificate != nil {
		cert, err := certificateFor(key, a.certificate)
		if err != nil {
			return "", err
		}
		long, short := sha256.Sum256(cert.Raw), sha1.Sum(cert.Raw)
		header["x5t#S256"], header["x5t"] = base64.RawURLEncoding.EncodeToString(long[:]), base64.RawURLEncoding.EncodeToString(short[:])
	}
	claims := claimsFor(a.issuer, assertionLife)
	claims["sub"], claims["aud"], claims["jti"], claims["nbf"] = a.subject, a.audience, rand.Text(), claims["iat"]
	return signJWT(key, a.algorithm, header, claims)
}

// claimsFor returns the claims of a JWT whose exp is life after its iat.
func claimsFor(issuer string, life time.Duration) jwt.MapClaims {
	issued := time.Now().Add(-clockAllowance)
	return jwt.MapClaims{"iss": issuer, "iat": issued.Unix(), "exp": issued.Add(life).Unix()}
}

// signJWT lets the key decide an empty algorithm, and leaves out empty headers.
func signJWT(key crypto.Signer, algorithm string, header map[string]string, claims jwt.MapClaims) (string, error) {
	usable := algorithmsOf(key)
	if len(usable) == 0 {
		return "", errors.New("no JWT can be signed with this key; use RSA, P-256, P-384, P-521 or Ed25519")
	}
	if algorithm = cmp.Or(algorithm, usable[0]); !slices.Contains(usable, algorithm) {
		return "", fmt.Errorf("the key is one for %s, and cannot sign with %s", usable[0], algorithm)
	}
	token := jwt.NewWithClaims(jwt.GetSigningMethod(algorithm), claims)
	for name, value := range header {
		if value != "" {
			token.Header[name] = value
		}
	}
	return token.SignedString(key)
}

// algorithmsOf lists the default first.
func algorithmsOf(key crypto.Signer) []string {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		return []string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512"}
	case *ecdsa.PrivateKey:
		return map[int][]string{256: {"ES256"}, 384: {"ES384"}, 521: {"ES512"}}[key.Params().BitSize]
	case ed25519.PrivateKey:
		return []string{"EdDSA"}
	}
	return nil
}

func keyFrom(feed *source.Feed) (crypto.Signer, error) {
	text, err := feed.NeedText()
	if err != nil {
		return nil, err
	}
	key, err := pemtext.PrivateKey([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("source %q holds no private key that can be used: %w", feed.Name(), err)
	}
	return key, nil
}

func certificateFor(key crypto.Signer, feed *source.Feed) (*x509.Certificate, error) {
	text, err := feed.NeedText()
	if err != nil {
		return nil, err
	}
	bundle, err := pemtext.ParseBundle([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("source %q holds no certificate for the key: %w", feed.Name(), err)
	}
	for _, cert := range bundle.Certificates {
		if pemtext.Matches(key, cert) {
			return cert, nil
		}
	}
	return nil, fmt.Errorf("source %q holds no certificate for the key", feed.Name())
}

package oauth2

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// assertion proves the client with a JWT that is signed anew for each call (RFC 7523).
type assertion struct {
	key                *secret.Handle[secret.Key]
	method             jwt.SigningMethod
	clientID, audience string
	life               time.Duration
}

// compileAssertion reports at s, the position of token_secret, a key that cannot sign.
func compileAssertion(ctx extension.Context, s compile.Scope, cfg *oauth2v3.OAuth2Config) *assertion {
	settings := cfg.GetPrivateKeyJwtConfig()
	a := &assertion{
		method:   jwt.GetSigningMethod(settings.GetSigningAlgorithm().String()),
		clientID: cfg.GetCredentials().GetClientId(),
		audience: cmp.Or(settings.GetAssertionAudience(), cfg.GetTokenEndpoint().GetUri()),
		life:     compile.Duration(settings.GetAssertionLifetime(), time.Minute).Truncate(time.Second),
	}
	if a.method == nil {
		return nil // The checker refuses an unknown algorithm.
	}
	a.key = useKey(ctx, s, cfg.GetCredentials().GetTokenSecret(), func(s compile.Scope, key *secret.Key) {
		_, err := a.sign(key)
		if fault, ok := errors.AsType[*pemtext.Fault](err); ok {
			s.Fail("the secret, or else its entry private_key, must be a private key: "+fault.Cause, fault.Fix)
		} else if err != nil {
			s.Fail(err.Error(), "give a key that suits signing_algorithm")
		}
	})
	return a
}

func (a *assertion) addTo(params url.Values) error {
	key, err := loadTokenSecret(a.key)
	if err != nil {
		return err
	}
	signed, err := a.sign(key)
	params.Set("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
	params.Set("client_assertion", signed)
	return err
}

func (a *assertion) sign(key *secret.Key) (string, error) {
	text := key.Bytes()
	if len(text) == 0 {
		text = key.Part("private_key")
	}
	private, err := pemtext.PrivateKey(text)
	if err != nil {
		return "", err
	}
	now := time.Now()
	token := jwt.NewWithClaims(a.method, jwt.MapClaims{
		"iss": a.clientID, "sub": a.clientID, "aud": a.audience, "jti": rand.Text(), "iat": now.Unix(), "exp": now.Add(a.life).Unix(),
	})
	if id := tokentext.Trim(key.Part("key_id")); id != "" {
		token.Header["kid"] = id
	}
	signed, err := token.SignedString(private)
	if err != nil {
		return "", fmt.Errorf("the private key cannot sign with %s", a.method.Alg())
	}
	return signed, nil
}

// Package oidc verifies the JWTs with which callers say who they are, and finds their issuers' keys.
package oidc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/jwks"
)

// clockSkew is how early a token may be used. It may never be used late.
const clockSkew = time.Minute

var (
	// ErrUnavailable marks a credential that could not be judged, which is no word against it.
	ErrUnavailable = errors.New("the credential cannot be verified at the moment")
	// ErrOtherIssuer marks a token that may be for another verifier.
	ErrOtherIssuer = errors.New("it is not a JWT of any configured issuer")
)

// Keys returns an issuer's keys, for a token that names kid.
type Keys func(ctx context.Context, kid string) (*jwks.Set, error)

// LocalKeys parses the key set that read gives, and keeps the last that made sense.
func LocalKeys(read func() (string, error)) Keys {
	var parsed atomic.Pointer[jwks.Set]
	return func(context.Context, string) (*jwks.Set, error) {
		text, err := read()
		if err != nil {
			return nil, err
		}
		last := parsed.Load()
		keys, err := jwks.Parse([]byte(text), last)
		if err == nil {
			parsed.Store(keys)
		} else if last != nil {
			return last, nil
		}
		return keys, err
	}
}

// Verifier verifies the JWTs of one issuer. It is safe for concurrent use.
type Verifier struct {
	issuer string
	parser *jwt.Parser
	keys   Keys
}

// NewVerifier takes any iss if issuer is empty. A token must be for one of the audiences.
func NewVerifier(issuer string, audiences []string, keys Keys) *Verifier {
	return &Verifier{issuer: issuer, keys: keys, parser: jwt.NewParser(
		jwt.WithAudience(audiences...), jwt.WithExpirationRequired(), jwt.WithLeeway(clockSkew), jwt.WithJSONNumber(),
	)}
}

// Verify returns a token's claims, which include exp. Its errors quote no token.
func (v *Verifier) Verify(ctx context.Context, text string) (jwt.MapClaims, error) {
	claims := jwt.MapClaims{}
	var keyless error
	_, err := v.parser.ParseWithClaims(text, claims, func(token *jwt.Token) (any, error) {
		var candidates jwt.VerificationKeySet
		candidates, keyless = v.candidates(ctx, token)
		return candidates, keyless
	})
	switch {
	case keyless != nil:
		return nil, keyless
	case errors.Is(err, jwt.ErrTokenMalformed):
		// The parser's words may quote the token.
		return nil, ErrOtherIssuer
	case err != nil:
		return nil, err
	}
	if end, _ := claims.GetExpirationTime(); !time.Now().Before(end.Time) {
		return nil, jwt.ErrTokenExpired
	}
	// The parser takes a time that overflows for one in the past.
	if start, ok := claims["nbf"].(json.Number); ok {
		if seconds, _ := start.Float64(); seconds > float64(time.Now().Add(clockSkew).Unix()+1) {
			return nil, jwt.ErrTokenNotValidYet
		}
	}
	return claims, nil
}

func (v *Verifier) candidates(ctx context.Context, token *jwt.Token) (candidates jwt.VerificationKeySet, err error) {
	if issuer, _ := token.Claims.GetIssuer(); v.issuer != "" && issuer != v.issuer {
		return candidates, ErrOtherIssuer
	}
	// The parser stops at the end of the first value.
	if payload, _ := v.parser.DecodeSegment(strings.Split(token.Raw, ".")[1]); !json.Valid(payload) {
		return candidates, errors.New("its claims are followed by other text")
	}
	// RFC 7515 has a token refused if it marks an extension as critical, as we know none.
	if _, critical := token.Header["crit"]; critical {
		return candidates, errors.New("its crit header asks for an extension that is not supported")
	}
	kid, _ := token.Header["kid"].(string)
	keys, err := v.keys(ctx, kid)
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

// ClaimMatches takes a value as encoding/json gives it.
func ClaimMatches(claim any, wanted *regexp.Regexp) bool {
	switch value := claim.(type) {
	case string:
		return wanted.MatchString(value)
	case json.Number:
		return wanted.MatchString(value.String())
	case bool:
		return wanted.MatchString(strconv.FormatBool(value))
	case []any:
		return slices.ContainsFunc(value, func(member any) bool { return ClaimMatches(member, wanted) })
	}
	return false
}

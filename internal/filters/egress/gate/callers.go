package gate

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/oidc"
	"github.com/sendling/sendling/internal/secret"
)

// caller is who sent a request. The zero value is nobody in particular.
type caller struct {
	name string
	// expires is when the proof ends. The zero time is never.
	expires time.Time
}

func (c caller) hasExpired() bool { return !c.expires.IsZero() && !time.Now().Before(c.expires) }

// callers are those who may use a proxy port. Its lists are in order of name.
type callers struct {
	names        []string
	passwords    map[string]*secret.Handle[secret.Token]
	jwts         []*jwtCaller
	certificates []certificateCaller
}

type certificateCaller struct {
	name     string
	uri, dns *regexp.Regexp
}

func compileCallers(ctx extension.Context, cfgs map[string]*egressv1.CallerProof, keys keyCache) *callers {
	c := &callers{names: slices.Sorted(maps.Keys(cfgs)), passwords: map[string]*secret.Handle[secret.Token]{}}
	for _, name := range c.names {
		at := ctx.Key(name)
		if name == "" {
			at.Fail("the caller has no name", "give it one")
		}
		switch proof := cfgs[name].GetProof().(type) {
		case *egressv1.CallerProof_Password:
			if strings.Contains(name, ":") {
				at.Fail("a user name cannot hold a colon", "rename the caller")
			}
			c.passwords[name] = ctx.Secrets.Token(at.Scope.Field("password"), proof.Password)
		case *egressv1.CallerProof_Jwt:
			c.jwts = append(c.jwts, compileJWTCaller(at.Field("jwt"), name, proof.Jwt, keys))
		case *egressv1.CallerProof_Certificate:
			c.certificates = append(c.certificates, certificateCaller{
				name: name,
				uri:  compilePattern(at.Scope.Field("certificate"), proof.Certificate, `[^/]*`),
				dns:  wildcard(strings.ToLower(proof.Certificate), `[^/.]*`),
			})
		default:
			at.Fail("the caller has no proof", "set one of password, jwt and certificate")
		}
	}
	return c
}

func compilePattern(s compile.Scope, pattern, star string) *regexp.Regexp {
	if pattern == "" {
		s.Fail("it is empty", "give a value, or a pattern with *")
	}
	return wildcard(pattern, star)
}

// wildcard matches the whole of a text, with star as the expression for each * in pattern.
func wildcard(pattern, star string) *regexp.Regexp {
	literal := regexp.QuoteMeta(strings.ToValidUTF8(pattern, "\ufffd"))
	return regexp.MustCompile(`(?s)^` + strings.ReplaceAll(literal, `\*`, star) + `$`)
}

// identify goes by Proxy-Authorization, and then by the connection's certificate.
func (c *callers) identify(req *message.Request) (caller, *refusal) {
	if len(c.names) == 0 {
		return caller{}, nil
	}
	user, proof := parseAuthorization(req.Header.Get("proxy-authorization"))
	cause := "the proxy's port needs a caller's password, token or certificate"
	var err error
	if proof != "" {
		if c.isPassword(user, proof) {
			return caller{name: user}, nil
		}
		var found caller
		if found, err = identifyJWT(req, c.jwts, user, proof); err == nil {
			return found, nil
		}
		cause = "the proxy password or token is not that of any caller"
		if !errors.Is(err, oidc.ErrOtherIssuer) {
			cause = "the token was not accepted: " + describeJWTError(err)
		}
	}
	switch found, ok := c.identifyCertificate(req.Info.Conn); {
	case ok && !found.hasExpired():
		return found, nil
	case ok:
		cause = "the certificate of this connection has expired"
	case errors.Is(err, oidc.ErrUnavailable):
		return caller{}, &refusal{
			status: 503, reason: audit.CallerUnverifiable, kind: "proxy_internal_error",
			cause: "the keys of the token's issuer cannot be had at the moment", advice: "Try again. The proxy's log has the cause.",
		}
	}
	return caller{}, &refusal{
		status: 407, reason: audit.Unauthenticated, kind: denied, cause: cause,
		advice: "Put the password or token in the proxy's URL, as in http://CALLER:PASSWORD@HOST:PORT, or add the caller under callers in the file.",
	}
}

// parseAuthorization returns no user for a bearer token.
func parseAuthorization(value string) (user, proof string) {
	scheme, rest, _ := strings.Cut(value, " ")
	switch rest = strings.TrimLeft(rest, " "); strings.ToLower(scheme) {
	case "bearer":
		return "", rest
	case "basic":
		if decoded, err := base64.StdEncoding.DecodeString(rest); err == nil {
			user, proof, _ = strings.Cut(string(decoded), ":")
		}
	}
	return user, proof
}

func (c *callers) isPassword(user, shown string) bool {
	handle := c.passwords[user]
	if handle == nil {
		return false
	}
	password, ok := handle.Load()
	if !ok {
		return false
	}
	// Digests have one length, so the time taken does not tell the password's.
	want, got := sha256.Sum256([]byte(password.Value())), sha256.Sum256([]byte(shown))
	return subtle.ConstantTimeCompare(want[:], got[:]) == 1
}

func (c *callers) identifyCertificate(conn *message.Conn) (caller, bool) {
	if conn == nil || !conn.PeerVerified {
		return caller{}, false
	}
	leaf := conn.TLS.PeerCertificates[0]
	for _, known := range c.certificates {
		if slices.ContainsFunc(leaf.URIs, func(uri *url.URL) bool { return known.uri.MatchString(uri.String()) }) ||
			slices.ContainsFunc(leaf.DNSNames, func(name string) bool { return known.dns.MatchString(strings.ToLower(name)) }) {
			return caller{known.name, leaf.NotAfter}, true
		}
	}
	return caller{}, false
}

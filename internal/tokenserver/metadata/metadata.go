// Package metadata serves tokens over HTTP, in the style of a metadata server.
package metadata

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

const (
	jsonPath = "/v1/token/"
	barePath = "/v1/raw/"
)

type evidenceKey struct{}

type handler struct {
	door *access.Door
	at   endpoint.Endpoint
}

// refusal is a reply without a token.
type refusal struct {
	status int
	text   string
}

// notFound is the reply for an unknown name and a forbidden one alike.
var notFound = &refusal{http.StatusNotFound, "there is no such token for this caller"}

// NewServer returns the server of one endpoint. secured is nil unless that has TLS.
func NewServer(door *access.Door, at endpoint.Endpoint, secured *tls.Config) *http.Server {
	return &http.Server{
		Handler: handler{door, at}, TLSConfig: secured,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, evidenceKey{}, at.Evidence(conn))
		},
	}
}

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	name, bare := strings.CutPrefix(r.URL.Path, barePath)
	name, asJSON := strings.CutPrefix(name, jsonPath)
	audiences, refused := h.check(r, bare != asJSON)
	var token *source.Value
	if refused == nil {
		token, refused = h.find(r, name, audiences)
	}
	switch {
	case refused != nil:
		refused.write(w)
	case bare:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, token.Text())
	default:
		writeJSON(w, token)
	}
}

func (r *refusal) write(w http.ResponseWriter) {
	switch r.status {
	case http.StatusMethodNotAllowed:
		w.Header().Set("Allow", http.MethodGet)
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
		// Only a new connection can bring a new certificate.
		w.Header().Set("Connection", "close")
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	}
	http.Error(w, r.text, r.status)
}

func writeJSON(w http.ResponseWriter, token *source.Value) {
	reply := struct {
		AccessToken string `json:"access_token"`
		TokenType   string `json:"token_type"`
		ExpiresIn   *int64 `json:"expires_in,omitempty"`
	}{AccessToken: token.Text(), TokenType: "Bearer"}
	if end := token.Expires(); !end.IsZero() {
		reply.ExpiresIn = new(max(int64(time.Until(end)/time.Second), 0))
	}
	w.Header().Set("Content-Type", "application/json")
	// Encoding fails only if the client has gone.
	_ = json.NewEncoder(w).Encode(reply)
}

// check turns away what a program could be tricked into sending on another's behalf, and returns
// the audiences that are asked for.
func (h handler) check(r *http.Request, knownPath bool) (audiences []string, _ *refusal) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	audiences = query["audience"]
	query.Del("audience")
	switch {
	case !knownPath:
		return nil, &refusal{http.StatusNotFound, "ask for " + jsonPath + "NAME or " + barePath + "NAME"}
	case r.Method != http.MethodGet:
		return nil, &refusal{http.StatusMethodNotAllowed, "use GET"}
	case r.Header.Get("Metadata-Flavor") == "" && r.Header.Get("Metadata") != "true":
		return nil, &refusal{http.StatusForbidden, "send the header Metadata-Flavor: Sendling"}
	case r.Header["X-Forwarded-For"] != nil || r.Header["Forwarded"] != nil:
		return nil, &refusal{http.StatusForbidden, "the request has come through a proxy; send it directly"}
	case !h.at.TLS && !h.at.IsUnix() && !isLoopback(r.Host):
		// A web page could reach loopback under a name of its own.
		return nil, &refusal{http.StatusForbidden, "the Host header must be localhost or a loopback address"}
	case err != nil || len(query) > 0:
		return nil, &refusal{http.StatusBadRequest, "the only parameter is audience"}
	}
	return audiences, nil
}

func isLoopback(authority string) bool {
	host := (&url.URL{Host: authority}).Hostname()
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

func (h handler) find(r *http.Request, name string, audiences []string) (*source.Value, *refusal) {
	shown := r.Context().Value(evidenceKey{}).(identity.Evidence)
	shown.Bearer = endpoint.Bearer(r.Header["Authorization"])
	if r.TLS != nil {
		shown.Chain = r.TLS.PeerCertificates
	}
	caller, err := h.door.Admit(r.Context(), shown)
	if caller == nil {
		return nil, &refusal{http.StatusServiceUnavailable, err.Error()}
	}
	defer caller.Leave()
	waiting, cancel := context.WithTimeout(r.Context(), access.Patience)
	defer cancel()
	for ; err == nil; err = caller.Verify(r.Context()) {
		verdict := caller.Judge(name)
		if !verdict.Granted {
			caller.Record(verdict)
			return nil, notFound
		}
		token, refused := obtain(waiting, caller, verdict, audiences)
		switch {
		case caller.IsSuperseded():
			continue
		case refused != nil:
			caller.Refuse(verdict, refused.text)
		default:
			caller.Record(verdict)
		}
		return token, refused
	}
	if errors.Is(err, identity.ErrUnavailable) {
		return nil, &refusal{http.StatusServiceUnavailable, identity.ErrUnavailable.Error()}
	}
	return nil, &refusal{http.StatusUnauthorized, "the credential is not accepted; the token server's audit log says why"}
}

func obtain(ctx context.Context, caller *access.Caller, verdict access.Verdict, audiences []string) (*source.Value, *refusal) {
	unavailable := &refusal{http.StatusServiceUnavailable, "the token has no value at the moment"}
	entry, release, err := caller.Open(verdict)
	if err != nil {
		return nil, unavailable
	}
	defer release()
	if entry.Kind() != source.Text {
		return nil, &refusal{http.StatusBadRequest, "only tokens are served over HTTP; ask for this secret by SDS"}
	}
	changed := make(chan struct{}, 1)
	defer entry.Wake(changed)()
	for entry.Status().Pending {
		select {
		case <-changed:
			continue
		case <-caller.Superseded():
		case <-ctx.Done():
		}
		return nil, unavailable
	}
	token, ok := entry.Load()
	if !ok {
		return nil, unavailable
	}
	return token, checkAudiences(token.Text(), audiences)
}

// checkAudiences refuses rather than hand over a token that was not asked for.
func checkAudiences(token string, wanted []string) *refusal {
	if len(wanted) == 0 {
		return nil
	}
	claims := jwt.MapClaims{}
	if _, _, err := jwt.NewParser().ParseUnverified(token, claims); errors.Is(err, jwt.ErrTokenMalformed) {
		// An opaque token's audience is known only to its issuer.
		return nil
	}
	actual, _ := claims.GetAudience()
	if slices.ContainsFunc(wanted, func(audience string) bool { return !slices.Contains(actual, audience) }) {
		return &refusal{http.StatusBadRequest, "the token is not meant for that audience; set the audience in the secret's source"}
	}
	return nil
}

package demo

import (
	"crypto/rand"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// upstream is an API that answers only to tokens that it issued.
type upstream struct {
	name string

	mu sync.Mutex
	// tokens holds every token issued, and the first revoked of them no longer work.
	tokens  []string
	revoked int
}

// receipt is an upstream's account of a request. It numbers the token rather than echo it.
type receipt struct {
	Upstream          string `json:"upstream"`
	Caller            string `json:"caller"`
	TokenNumber       int    `json:"token_number"`
	ClientCertificate string `json:"client_certificate,omitempty"`
}

func (u *upstream) issueToken() (token string, number int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.tokens = append(u.tokens, rand.Text())
	return u.tokens[len(u.tokens)-1], len(u.tokens)
}

func (u *upstream) revokeOldTokens() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.revoked = len(u.tokens) - 1
}

func (u *upstream) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	u.mu.Lock()
	number := slices.Index(u.tokens, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) + 1
	valid := number > u.revoked
	u.mu.Unlock()
	if !valid {
		http.Error(w, "that is not a current token of "+u.name, http.StatusForbidden)
		return
	}
	reply := receipt{Upstream: u.name, Caller: r.Header.Get("X-Caller"), TokenNumber: number}
	if r.TLS != nil {
		reply.ClientCertificate = r.TLS.PeerCertificates[0].Subject.CommonName
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(reply)
}

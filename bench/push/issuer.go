package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"time"
)

// tokenSize is that of a typical JWT.
const tokenSize = 1000

// issuer is a token URL. Each token is its number, padded with x.
type issuer struct {
	*httptest.Server
	mu     sync.Mutex
	issued []time.Time
}

func startIssuer() *issuer {
	i := new(issuer)
	i.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		i.mu.Lock()
		defer i.mu.Unlock()
		_, _ = fmt.Fprint(w, len(i.issued), strings.Repeat("x", tokenSize))
		i.issued = append(i.issued, time.Now())
	}))
	return i
}

// since returns when a token was issued, and how many were from then until end.
func (i *issuer) since(token int, end time.Time) (issued time.Time, fetches int) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, at := range i.issued[token:] {
		if !at.After(end) {
			fetches++
		}
	}
	return i.issued[token], fetches
}

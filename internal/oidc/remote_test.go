package oidc

import (
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestOversizedRepliesAreRefusedByName(t *testing.T) {
	const keys = `{"keys":[{"kty":"oct","k":"c2hhcmVk"}]}`
	padding := strings.Repeat(" ", maxDocumentSize)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/head" {
			w.Header().Set("X-Long", strings.Repeat("a", maxDocumentSize))
		}
		if _, _ = io.WriteString(w, keys); req.URL.Path == "/full" {
			_, _ = io.WriteString(w, padding[len(keys):])
		} else {
			_, _ = io.WriteString(w, padding)
		}
	}))
	defer server.Close()
	get := func(origin Origin) error {
		_, err := NewRemoteKeys(origin, slog.New(slog.DiscardHandler)).Get(t.Context(), "", nil)
		return err
	}
	if err := get(Origin{URL: server.URL + "/full"}); err != nil {
		t.Errorf("a key set at the limit: %v", err)
	}
	for origin, want := range map[Origin]string{
		{URL: server.URL}:           "the key set: the reply is larger than 1 MiB",
		{Issuer: server.URL}:        "OpenID discovery: the reply is larger than 1 MiB",
		{URL: server.URL + "/head"}: "headers exceeded",
	} {
		if err := get(origin); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: %v, want %q", origin, err, want)
		}
	}
}

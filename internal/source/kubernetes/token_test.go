package kubernetes

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

func newReviewer(t *testing.T, cfg *secretsv1.KubernetesApi) *Reviewer {
	resource := compile.NewResource(compile.Env{}, "")
	t.Cleanup(resource.Release)
	reviewer := NewReviewer(must(newBench(t).Compile(t, "{}"))(t), resource.Scope(), cfg)
	if err := resource.Start(); err != nil || len(resource.Problems()) > 0 {
		t.Fatal(err, resource.Problems())
	}
	return reviewer
}

func (f *fixture) reviewer() *Reviewer {
	return newReviewer(f.t, &secretsv1.KubernetesApi{Kubeconfig: f.cluster.Kubeconfig(f.t, f.Token("reader"), f.Name)})
}

func TestARequestedTokenIsTheAccountsUntilThatIsDeleted(t *testing.T) {
	f := newFixture(t)
	f.cluster.AllowReviews(t, f.user)
	want := f.Account("billing")
	feed := f.run("kubernetes_token", "service_account: billing, audiences: [ledger], lifetime: 900s")
	wantError(t, sourcetest.Lack(t, feed), `the verb create on serviceaccounts/token for "billing"`)
	f.Allow(f.user, []string{"create"}, "serviceaccounts/token", "billing")
	token := sourcetest.Next(t, feed, nil)
	if left := time.Until(token.Expires()); left < 10*time.Minute || left > 15*time.Minute {
		t.Errorf("the token has %v left", left)
	}
	user, groups, expiry, err := f.reviewer().Review(t.Context(), token.Text(), []string{"other", "ledger"})
	if err != nil || user != want || !slices.Contains(groups, "system:serviceaccounts:"+f.Name) || !expiry.Equal(token.Expires()) {
		t.Errorf("the review gives %q, %q, %v, %v", user, groups, expiry, err)
	}

	f.Delete("ServiceAccount", "billing")
	eventually(t, "the token is withdrawn", func() bool {
		value, held := feed.Load()
		if held {
			feed.Refresh(value.Text())
		}
		return !held
	})
	wantError(t, feed.Status().Err, "billing does not exist")
}

func TestAReviewTellsRefusalFromFailure(t *testing.T) {
	f := newFixture(t)
	reviewer, token := f.reviewer(), f.Token("reader", "sendling")
	_, _, _, err := reviewer.Review(t.Context(), token, []string{"sendling"})
	if wantError(t, err, "system:auth-delegator"); errors.Is(err, ErrRefused) {
		t.Errorf("a review that was not made counts as a refusal: %v", err)
	}
	f.cluster.AllowReviews(t, f.user)
	for _, c := range []struct {
		token     string
		audiences []string
		good      bool
	}{
		{token, []string{"sendling"}, true},
		{f.Token("reader"), nil, true},
		{token, []string{"other"}, false},
		{token, nil, false},
		{f.Token("reader"), []string{"sendling"}, false},
		{f.cluster.AdminToken, []string{"sendling"}, false},
		{"made-up", nil, false},
		{"", nil, false},
	} {
		user, _, _, err := reviewer.Review(t.Context(), c.token, c.audiences)
		if c.good && (err != nil || user != f.user) || !c.good && (!errors.Is(err, ErrRefused) || user != "") {
			t.Errorf("a token of %d bytes for %q gives %q, %v", len(c.token), c.audiences, user, err)
		}
	}
	if namespace := must(reviewer.Namespace())(t); namespace != f.Name {
		t.Errorf("the namespace is %q", namespace)
	}
}

func TestAReviewDoesNotTakeTheServersWordAlone(t *testing.T) {
	claims := fmt.Appendf(nil, `{"exp": %d}`, time.Now().Unix()-5)
	token := "eyJhbGciOiJSUzI1NiJ9." + base64.RawURLEncoding.EncodeToString(claims) + ".c2ln"
	for verdict, want := range map[string]string{
		`{"authenticated": true, "user": {"username": "a"}}`:                            "did not confirm",
		`{"authenticated": true, "user": {"username": "a"}, "audiences": ["other"]}`:    "did not confirm",
		`{"authenticated": true, "user": {"username": "a"}, "audiences": ["sendling"]}`: "it expired",
		`{"authenticated": true, "audiences": ["sendling"]}`:                            "does not know it",
		`{"error": "bad token ` + token + `"}`:                                          "bad token [redacted]",
		`null`:                                                                          "is not a TokenReview",
	} {
		server := httptest.NewServer(say(`{"kind": "TokenReview", "status": ` + verdict + `}`))
		t.Cleanup(server.Close)
		_, _, _, err := newReviewer(t, &secretsv1.KubernetesApi{Url: server.URL}).Review(t.Context(), token, []string{"sendling"})
		if wantError(t, err, want); errors.Is(err, ErrRefused) == (verdict == "null") || strings.Contains(err.Error(), token) {
			t.Errorf("%s gives %v", verdict, err)
		}
	}
}

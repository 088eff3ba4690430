package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
)

// shortestLifetime is the least that the API server accepts.
const shortestLifetime = 10 * time.Minute

type tokenSpec struct {
	Audiences         []string `json:"audiences,omitempty"`
	ExpirationSeconds int64    `json:"expirationSeconds"`
}

type tokenStatus struct {
	Token               string
	ExpirationTimestamp time.Time
}

func (s surroundings) planToken(c source.Context, cfg *secretsv1.KubernetesToken) source.Plan {
	a := s.compileAPI(c.Field("api"), cfg.GetApi())
	given, account := compileName(c.Field("service_account"), cfg.GetServiceAccount())
	lifetime := compile.Duration(cfg.GetLifetime(), time.Hour)
	if lifetime < shortestLifetime {
		c.Field("lifetime").Fail("Kubernetes issues no token for less than 10 minutes", "give 600s or more")
	}
	if slices.Contains(cfg.GetAudiences(), "") {
		c.Field("audiences").Fail("an audience is empty", "remove it")
	}
	spec := tokenSpec{cfg.GetAudiences(), int64(lifetime / time.Second)}
	return source.Plan{Gives: source.Text, Close: a.close, Fetch: func(ctx context.Context) (*source.Value, error) {
		at, namespace, err := a.locate(given)
		if err != nil {
			return nil, err
		}
		return requestToken(ctx, at, namespace, account, spec)
	}}
}

func requestToken(ctx context.Context, at *server, namespace, account string, spec tokenSpec) (*source.Value, error) {
	issued, err := create[tokenStatus](ctx, at, "TokenRequest", spec, request{
		path:  "/api/v1/namespaces/" + namespace + "/serviceaccounts/" + account + "/token",
		needs: fmt.Sprintf("the verb create on serviceaccounts/token for %q in namespace %q", account, namespace),
	})
	refused, isRefusal := errors.AsType[*refusal](err)
	switch {
	case isRefusal && refused.code == http.StatusNotFound && (refused.about == "serviceaccounts" || refused.about == "namespaces"):
		// An account's tokens end with it.
		return nil, source.Gone(fmt.Errorf("ServiceAccount %s/%s does not exist; create it", namespace, account))
	case isRefusal && refused.pause > 0:
		return nil, source.RetryAfter(err, refused.pause)
	case err != nil:
		return nil, err
	case issued.Token == "":
		return nil, at.unexpected("TokenRequest")
	}
	return source.NewText(issued.Token, issued.ExpirationTimestamp), nil
}

// compileName reads NAME or NAMESPACE/NAME.
func compileName(c source.Context, text string) (namespace, name string) {
	namespace, name, ok := splitName(text)
	if !ok {
		c.Fail("this is not the name of a Kubernetes object", "write NAME or NAMESPACE/NAME, in lower-case letters, digits, hyphens and dots")
	}
	return namespace, name
}

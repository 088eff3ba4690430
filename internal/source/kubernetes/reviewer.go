package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
)

// ErrRefused marks a verdict against a token. Any other error of a review means that there was no verdict.
var ErrRefused = errors.New("the token is refused")

// Reviewer asks the API server whose a token is. It is safe for concurrent use, and caches nothing.
type Reviewer struct{ api *api }

// NewReviewer compiles cfg, which may be nil, at s. The reviewer works until s is released.
func NewReviewer(set *source.Set, s compile.Scope, cfg *secretsv1.KubernetesApi) *Reviewer {
	r := &Reviewer{usualSurroundings().compileAPI(set.Context(s, "token_review"), cfg)}
	s.OnRelease(r.api.close)
	return r
}

// Namespace returns the namespace of names that give none, for sources with the same settings.
func (r *Reviewer) Namespace() (string, error) {
	_, namespace, err := r.api.locate("")
	return namespace, err
}

type reviewSpec struct {
	Token     string   `json:"token"`
	Audiences []string `json:"audiences,omitempty"`
}

type reviewStatus struct {
	Authenticated bool
	Audiences     []string
	Error         string
	User          struct {
		Username string
		Groups   []string
	}
}

// Review returns the holder of a token that is meant for one of the audiences or, given none, for
// the API server. The expiry is zero if the token states none.
func (r *Reviewer) Review(ctx context.Context, token string, audiences []string) (username string, groups []string, expiry time.Time, err error) {
	if token == "" {
		return "", nil, time.Time{}, fmt.Errorf("%w: it is empty", ErrRefused)
	}
	verdict, err := r.ask(ctx, reviewSpec{token, audiences})
	if err != nil {
		return "", nil, time.Time{}, fmt.Errorf("cannot ask for a TokenReview: %w", err)
	}
	expiry = tokentext.Expiry(token)
	if why := verdict.objection(audiences, expiry); why != "" {
		return "", nil, time.Time{}, fmt.Errorf("%w: %s", ErrRefused, printable(why, token))
	}
	return verdict.User.Username, verdict.User.Groups, expiry, nil
}

func (r *Reviewer) ask(ctx context.Context, spec reviewSpec) (*reviewStatus, error) {
	at, err := r.api.server()
	if err != nil {
		return nil, err
	}
	return create[reviewStatus](ctx, at, "TokenReview", spec, request{
		path:   "/apis/" + authenticationV1 + "/tokenreviews",
		needs:  "the verb create on tokenreviews in the group authentication.k8s.io, as the ClusterRole system:auth-delegator does",
		secret: spec.Token,
	})
}

func (s *reviewStatus) objection(audiences []string, expiry time.Time) string {
	switch {
	case !s.Authenticated && s.Error != "":
		return "the API server says: " + s.Error
	case !s.Authenticated || s.User.Username == "":
		return "the API server does not know it"
	case len(audiences) > 0 && !slices.ContainsFunc(s.Audiences, func(a string) bool { return slices.Contains(audiences, a) }):
		// An authenticator that knows nothing of audiences vouches for a token that was meant for anyone.
		return fmt.Sprintf("the API server did not confirm that it is meant for any of %q", audiences)
	case !expiry.IsZero() && time.Until(expiry) <= 0:
		// The API server allows a minute more.
		return "it expired at " + expiry.UTC().Format(time.RFC3339)
	}
	return ""
}

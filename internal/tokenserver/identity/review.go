package identity

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source/kubernetes"
)

const (
	reviewLife = 10 * time.Second
	// These bound what callers who make up tokens can cost us and the API server.
	maxCachedReviews, maxConcurrentReviews = 10_000, 16
)

// reviews remembers the API server's verdicts for a moment.
type reviews struct {
	reviewer  *kubernetes.Reviewer
	audiences []string
	turns     chan struct{}

	mu       sync.Mutex
	verdicts map[[sha256.Size]byte]review
}

type review struct {
	account string
	err     error
	ends    time.Time
}

// ReviewWith returns a function for [Verifier].Review.
func ReviewWith(reviewer *kubernetes.Reviewer, audiences []string) func(context.Context, string) (string, error) {
	return (&reviews{
		reviewer: reviewer, audiences: audiences,
		turns: make(chan struct{}, maxConcurrentReviews), verdicts: make(map[[sha256.Size]byte]review),
	}).review
}

func (r *reviews) review(ctx context.Context, token string) (string, error) {
	key := sha256.Sum256([]byte(token))
	if verdict, ok := r.recall(key); ok {
		return verdict.account, verdict.err
	}
	select {
	case r.turns <- struct{}{}:
		defer func() { <-r.turns }()
	case <-ctx.Done():
		return "", fmt.Errorf("%w: %w", ErrUnavailable, ctx.Err())
	}
	if verdict, ok := r.recall(key); ok {
		return verdict.account, verdict.err
	}
	user, _, _, err := r.reviewer.Review(ctx, token, r.audiences)
	if err != nil && !errors.Is(err, kubernetes.ErrRefused) {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	verdict := review{err: err, ends: time.Now().Add(reviewLife)}
	if account, ok := strings.CutPrefix(user, "system:serviceaccount:"); ok {
		verdict.account = strings.Replace(account, ":", "/", 1)
		if end := tokentext.Expiry(token); !end.IsZero() && end.Before(verdict.ends) {
			verdict.ends = end
		}
	} else if err == nil {
		verdict.err = errors.New("it is not a service account's")
	}
	r.remember(key, verdict)
	return verdict.account, verdict.err
}

func (r *reviews) recall(key [sha256.Size]byte) (review, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	verdict := r.verdicts[key]
	return verdict, time.Now().Before(verdict.ends)
}

func (r *reviews) remember(key [sha256.Size]byte, verdict review) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.verdicts) >= maxCachedReviews {
		clear(r.verdicts)
	}
	r.verdicts[key] = verdict
}

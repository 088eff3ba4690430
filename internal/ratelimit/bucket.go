// Package ratelimit holds what the rate limit filters share: token buckets, and the rules
// that describe a request.
package ratelimit

import (
	"sync"
	"time"

	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/compile"
)

const minFillInterval = 50 * time.Millisecond

// Rate is the size of a bucket, and how fast it fills.
type Rate struct{ Max, PerSecond float64 }

// CompileBucket compiles a TokenBucket. As in Envoy, tokens come steadily and not a fill at a time.
func CompileBucket(s compile.Scope, cfg *typev3.TokenBucket) Rate {
	interval := cfg.GetFillInterval().AsDuration()
	if interval < minFillInterval {
		s.Field("fill_interval").Fail("it is shorter than 50 ms", "use a longer interval, with more tokens_per_fill")
		return Rate{}
	}
	return Rate{Max: float64(cfg.GetMaxTokens()), PerSecond: float64(compile.Uint32(cfg.GetTokensPerFill(), 1)) / interval.Seconds()}
}

// NewBucket returns a full bucket.
func (r Rate) NewBucket() *Bucket { return &Bucket{Rate: r, tokens: r.Max, counted: time.Now()} }

// Bucket is a token bucket, and is safe for concurrent use. Unlike a limiter of x/time/rate,
// it can be given tokens back.
type Bucket struct {
	Rate

	mu      sync.Mutex
	tokens  float64
	counted time.Time
}

// Take removes n tokens, if there are so many. A negative n puts tokens in.
func (b *Bucket) Take(n float64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fill()
	if b.tokens < n {
		return false
	}
	b.tokens = min(b.Max, b.tokens-n)
	return true
}

// Level returns the whole tokens that are left and, if there is none, how long the next one takes.
func (b *Bucket) Level() (left uint64, next time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fill()
	if b.tokens >= 1 {
		return uint64(b.tokens), 0
	}
	return 0, time.Duration((1 - b.tokens) / b.PerSecond * float64(time.Second))
}

func (b *Bucket) fill() {
	now := time.Now()
	b.tokens = min(b.Max, b.tokens+now.Sub(b.counted).Seconds()*b.PerSecond)
	b.counted = now
}

package ratelimit

import (
	"cmp"
	"container/list"
	"crypto/sha256"
	"slices"
	"strconv"
	"sync"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	localv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/local_ratelimit/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/ratelimit"
)

const defaultMaxDynamic = 20

// bucketPlan says which buckets a local limit has.
type bucketPlan struct {
	// fallback is nil without a token_bucket.
	fallback       *ratelimit.Rate
	alwaysFallback bool
	// patterns have those without a wildcard first.
	patterns   []pattern
	maxDynamic int
}

// pattern is one of the configured descriptors. An entry without a value matches any, with a bucket for each.
type pattern struct {
	entries []*commonv3.RateLimitDescriptor_Entry
	rate    ratelimit.Rate
	shadow  bool
}

func compileBucketPlan(s compile.Scope, cfg *localv3.LocalRateLimit) *bucketPlan {
	plan := &bucketPlan{
		alwaysFallback: compile.Bool(cfg.GetAlwaysConsumeDefaultTokenBucket(), true),
		maxDynamic:     int(compile.Uint32(cfg.GetMaxDynamicDescriptors(), defaultMaxDynamic)),
	}
	if cfg.GetTokenBucket() != nil {
		plan.fallback = new(ratelimit.CompileBucket(s.Field("token_bucket"), cfg.GetTokenBucket()))
	}
	var wild []pattern
	seen := make(map[[sha256.Size]byte]bool)
	for i, descriptor := range cfg.GetDescriptors() {
		at := s.Field("descriptors").Index(i)
		p := pattern{descriptor.GetEntries(), ratelimit.CompileBucket(at.Field("token_bucket"), descriptor.GetTokenBucket()), descriptor.GetShadowMode()}
		if seen[digest(p.entries)] {
			at.Fail("an earlier descriptor has the same entries", "keep one of them")
		}
		seen[digest(p.entries)] = true
		if slices.ContainsFunc(p.entries, func(e *commonv3.RateLimitDescriptor_Entry) bool { return e.GetValue() == "" }) {
			wild = append(wild, p)
		} else {
			plan.patterns = append(plan.patterns, p)
		}
	}
	plan.patterns = append(plan.patterns, wild...)
	return plan
}

// digest stands for entries, so that a client's long values are not kept.
func digest(entries []*commonv3.RateLimitDescriptor_Entry) [sha256.Size]byte {
	var text []byte
	for _, entry := range entries {
		text = strconv.AppendQuote(strconv.AppendQuote(text, entry.GetKey()), entry.GetValue())
	}
	return sha256.Sum256(text)
}

func (p *pattern) matches(entries []*commonv3.RateLimitDescriptor_Entry) bool {
	return slices.EqualFunc(p.entries, entries, func(want, got *commonv3.RateLimitDescriptor_Entry) bool {
		return want.GetKey() == got.GetKey() && (want.GetValue() == "" || want.GetValue() == got.GetValue())
	})
}

// buckets is the state of a limit, for a proxy or for one connection.
type buckets struct {
	plan     *bucketPlan
	fallback *ratelimit.Bucket
	// recent has the index of the plan's patterns.
	recent []recentBuckets
}

func (p *bucketPlan) newBuckets() *buckets {
	b := &buckets{plan: p, recent: make([]recentBuckets, len(p.patterns))}
	if p.fallback != nil {
		b.fallback = p.fallback.NewBucket()
	}
	return b
}

// outcome names the bucket that refused a request or, if none did, the slowest that it drew on.
type outcome struct {
	bucket            *ratelimit.Bucket
	descriptor        ratelimit.Descriptor
	limited, shadowed bool
}

type draw struct {
	bucket     *ratelimit.Bucket
	descriptor ratelimit.Descriptor
	shadow     bool
}

// charge goes from the slowest bucket to the fastest, so that a refused request spends little.
func (b *buckets) charge(descriptors []ratelimit.Descriptor) (result outcome) {
	var draws []draw
	for _, d := range descriptors {
		if i := slices.IndexFunc(b.plan.patterns, func(p pattern) bool { return p.matches(d.GetEntries()) }); i >= 0 {
			p := &b.plan.patterns[i]
			draws = append(draws, draw{b.recent[i].get(digest(d.GetEntries()), p.rate, b.plan.maxDynamic), d, p.shadow})
		}
	}
	slices.SortStableFunc(draws, func(a, b draw) int { return cmp.Compare(a.bucket.PerSecond, b.bucket.PerSecond) })
	if b.fallback != nil && (len(draws) == 0 || b.plan.alwaysFallback) {
		draws = append(draws, draw{bucket: b.fallback})
	}
	for _, d := range draws {
		taken := d.bucket.Take(hits(d.descriptor))
		result.limited = !taken && !d.shadow
		result.shadowed = result.shadowed || !taken && d.shadow
		if result.limited || result.bucket == nil {
			result.bucket, result.descriptor = d.bucket, d.descriptor
		}
		if result.limited {
			break
		}
	}
	return result
}

func hits(d ratelimit.Descriptor) float64 {
	n := 1.0
	if d.GetHitsAddend() != nil {
		n = float64(d.GetHitsAddend().GetValue())
	}
	if d.GetIsNegativeHits() {
		return -n
	}
	return n
}

// recentBuckets keeps those that were used last.
type recentBuckets struct {
	mu    sync.Mutex
	byKey map[[sha256.Size]byte]*list.Element
	order list.List
}

type keyedBucket struct {
	key    [sha256.Size]byte
	bucket *ratelimit.Bucket
}

func (r *recentBuckets) get(key [sha256.Size]byte, size ratelimit.Rate, limit int) *ratelimit.Bucket {
	r.mu.Lock()
	defer r.mu.Unlock()
	if element, found := r.byKey[key]; found {
		r.order.MoveToFront(element)
		return element.Value.(keyedBucket).bucket
	}
	if r.byKey == nil {
		r.byKey = make(map[[sha256.Size]byte]*list.Element)
	}
	bucket := size.NewBucket()
	r.byKey[key] = r.order.PushFront(keyedBucket{key, bucket})
	if r.order.Len() > limit {
		delete(r.byKey, r.order.Remove(r.order.Back()).(keyedBucket).key)
	}
	return bucket
}

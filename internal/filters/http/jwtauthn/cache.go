package jwtauthn

import (
	"cmp"
	"strings"
	"sync"
	"sync/atomic"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/jwks"
)

const (
	defaultCacheSize    = 100
	defaultMaxTokenSize = 4096
)

// accepted is a token whose signature is good, with all that a request needs of it.
type accepted struct {
	*token
	// keys is the set that verified it.
	keys     *jwks.Set
	rendered rendered
}

// tokenCache remembers one provider's verified tokens. A hit takes no lock. When it is
// full, it drops a token that was not used since the last sweep passed it (CLOCK).
type tokenCache struct {
	size, maxTokenSize int
	// byText maps a token's text to its *cacheEntry.
	byText sync.Map

	mu      sync.Mutex
	entries []*cacheEntry
	hand    int
}

type cacheEntry struct {
	text  string
	value atomic.Pointer[accepted]
	used  atomic.Bool
}

// newTokenCache takes nil too. Envoy caches only when asked, but a hit here changes no verdict.
func newTokenCache(cfg *jwtv3.JwtCacheConfig) *tokenCache {
	return &tokenCache{
		size:         int(cmp.Or(cfg.GetJwtCacheSize(), defaultCacheSize)),
		maxTokenSize: int(cmp.Or(cfg.GetJwtMaxTokenSize(), defaultMaxTokenSize)),
	}
}

func (c *tokenCache) lookup(text string) *accepted {
	found, ok := c.byText.Load(text)
	if !ok {
		return nil
	}
	entry := found.(*cacheEntry)
	// Reading first keeps cores from fighting over a popular entry.
	if !entry.used.Load() {
		entry.used.Store(true)
	}
	return entry.value.Load()
}

func (c *tokenCache) insert(text string, value *accepted) {
	if len(text) > c.maxTokenSize {
		return
	}
	// Parts of the request's text would keep its whole header block alive.
	text = strings.Clone(text)
	value.signed, value.encodedPayload, value.signature = "", "", nil

	c.mu.Lock()
	defer c.mu.Unlock()
	if found, ok := c.byText.Load(text); ok {
		found.(*cacheEntry).value.Store(value)
		return
	}
	entry := &cacheEntry{text: text}
	entry.value.Store(value)
	if len(c.entries) < c.size {
		c.entries = append(c.entries, entry)
	} else {
		c.replaceUnused(entry)
	}
	c.byText.Store(text, entry)
}

func (c *tokenCache) replaceUnused(entry *cacheEntry) {
	for range c.entries {
		if !c.entries[c.hand].used.Swap(false) {
			break
		}
		c.hand = (c.hand + 1) % c.size
	}
	c.byText.Delete(c.entries[c.hand].text)
	c.entries[c.hand] = entry
	c.hand = (c.hand + 1) % c.size
}

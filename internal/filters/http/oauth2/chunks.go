package oauth2

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const (
	// mostChunks is how many are joined, whatever the configuration lets be written.
	mostChunks  = 16
	countSuffix = "chunks"
)

// chunking splits a token over cookies NAME_0, NAME_1 and so on, which NAME_chunks counts. The zero value never splits.
type chunking struct{ maxSize, maxChunks int }

func compileChunking(cfg *oauth2v3.TokenCookieChunking) chunking {
	if cfg == nil {
		return chunking{}
	}
	return chunking{maxSize: int(compile.Uint32(cfg.GetMaxCookieSize(), 4096)), maxChunks: int(compile.Uint32(cfg.GetMaxChunks(), 8))}
}

func (c cookie) withSuffix(suffix string) cookie {
	c.name += "_" + suffix
	return c
}

func (c cookie) chunk(i int) cookie { return c.withSuffix(strconv.Itoa(i)) }

func isChunkOf(name, whole string) bool {
	rest, ok := strings.CutPrefix(name, whole)
	if !ok || !strings.HasPrefix(rest, "_") {
		return false
	}
	i, err := strconv.ParseUint(rest[1:], 10, 8)
	return rest[1:] == countSuffix || err == nil && i < mostChunks
}

// readChunked returns the cookie's value, whether or not it was split. It is empty if a chunk is missing.
func (c cookie) readChunked(header *message.Header) string {
	count, err := strconv.Atoi(c.withSuffix(countSuffix).read(header))
	if err != nil || count < 1 || count > mostChunks {
		return c.read(header)
	}
	var joined strings.Builder
	for i := range count {
		piece := c.chunk(i).read(header)
		if piece == "" {
			return ""
		}
		joined.WriteString(piece)
	}
	return joined.String()
}

// write returns what makes value the cookie's, and clears away what is left of the one before.
func (k chunking) write(request *message.Header, c cookie, value string, life time.Duration) (lines setCookies, err error) {
	var pieces [][]byte
	switch whole := c.set(value, life); {
	case value == "":
	case k.maxSize == 0 || len(whole) <= k.maxSize:
		return append(k.deleteChunks(request, c, 0), whole), nil
	default:
		room := k.maxSize - len(c.chunk(k.maxChunks-1).set("", life))
		if len(value) > room*k.maxChunks {
			return nil, fmt.Errorf("cookie %s needs %d bytes, which max_chunks cookies of max_cookie_size cannot hold; raise those", c.name, len(value))
		}
		pieces = slices.Collect(slices.Chunk([]byte(value), room))
		lines = append(lines, c.withSuffix(countSuffix).set(strconv.Itoa(len(pieces)), life))
	}
	for i, piece := range pieces {
		lines = append(lines, c.chunk(i).set(string(piece), life))
	}
	if c.narrow || c.isIn(request) {
		lines = append(lines, c.delete())
	}
	return append(lines, k.deleteChunks(request, c, len(pieces))...), nil
}

// deleteChunks deletes those that the browser may hold, but for the first few. With none kept, the count goes too.
func (k chunking) deleteChunks(request *message.Header, c cookie, kept int) (lines setCookies) {
	if count := c.withSuffix(countSuffix); kept == 0 && (c.narrow || count.isIn(request)) {
		lines = append(lines, count.delete())
	}
	for i := kept; i < mostChunks; i++ {
		if chunk := c.chunk(i); c.narrow && i < k.maxChunks || chunk.isIn(request) {
			lines = append(lines, chunk.delete())
		}
	}
	return lines
}

package discovery

import (
	"crypto/sha256"
	"encoding/base64"
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/source"
)

// holding is what a client has under one name. The zero value is nothing.
//
// It is written into versions, which clients send back when they reconnect. So a server that
// stores nothing can still empty a secret in the right form, and do that by the client's own
// word, which gives away nothing about the names that exist.
type holding struct {
	kind source.Kind
	// expires is zero if it has no end.
	expires time.Time
}

var kindLetters = map[source.Kind]string{source.Text: "t", source.Certificate: "c", source.Bundle: "b"}

// emptyVersion is that of an emptied secret.
const emptyVersion = "empty"

// version returns the version of one resource, as in ABCDEFGHIJ:t:1767225600000.
func (h holding) version(prefix string) string {
	return prefix + ":" + kindLetters[h.kind] + ":" + strconv.FormatInt(max(h.expires.UnixMilli(), 0), 10)
}

// parseVersion gives nothing for a version that is not ours.
func parseVersion(version string) (prefix string, h holding) {
	prefix, rest, _ := strings.Cut(version, ":")
	letter, number, _ := strings.Cut(rest, ":")
	milliseconds, err := strconv.ParseInt(number, 10, 64)
	for kind, known := range kindLetters {
		if known == letter && err == nil {
			if h.kind = kind; milliseconds > 0 {
				h.expires = time.UnixMilli(milliseconds)
			}
		}
	}
	return prefix, h
}

// nameTag stands for a name in the version of a whole response, which lists every holding.
func nameTag(name string) string {
	digest := sha256.Sum256([]byte(name))
	return base64.RawURLEncoding.EncodeToString(digest[:6])
}

// parseHoldings reads the version of a whole response, by name tag.
func parseHoldings(version string) map[string]holding {
	held := make(map[string]holding)
	for part := range strings.SplitSeq(version, ",") {
		if tag, h := parseVersion(part); h.kind != "" && len(held) < maxNames {
			held[tag] = h
		}
	}
	return held
}

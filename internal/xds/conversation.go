package xds

import (
	"slices"
	"strings"
	"time"

	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	wildcardName = "*"
	// rejectionPause slows the answer to a version that was rejected already. Many servers
	// meet each rejection with the same response, which would otherwise keep both ends spinning.
	rejectionPause = 500 * time.Millisecond
	// maxAnswers bounds what a server can pile up by sending without reading.
	maxAnswers = 1024
)

// interest is a set of resources to ask for.
type interest struct {
	wildcard bool
	// names are sorted.
	names []string
}

func (i interest) lists(name string) bool {
	_, found := slices.BinarySearch(i.names, name)
	return found
}

func (i interest) covers(name string) bool { return i.wildcard || i.lists(name) }

func (i interest) empty() bool { return !i.wildcard && len(i.names) == 0 }

func (i interest) equal(other interest) bool {
	return i.wildcard == other.wildcard && slices.Equal(i.names, other.names)
}

// spelled returns the names, with * for the wildcard.
func (i interest) spelled() []string {
	if i.wildcard {
		return append([]string{wildcardName}, i.names...)
	}
	return i.names
}

// without returns what i asks for and other does not.
func (i interest) without(other interest) interest {
	return interest{i.wildcard && !other.wildcard, slices.DeleteFunc(slices.Clone(i.names), other.lists)}
}

// conversation is what has been said about one topic on the current stream.
type conversation struct {
	// opened is true after the first request.
	opened bool
	asked  interest
	// explicit is true once a name was sent. Until then an empty list means the wildcard,
	// and afterwards it means nothing at all.
	explicit bool
	// legacy is true if the first request had no names.
	legacy bool
	// stale is true if the subscriptions may differ from asked. repeat calls for a request even if not.
	stale, repeat bool

	// answers are owed to the server, and are held back until notBefore.
	answers   []answer
	last      answer
	notBefore time.Time

	// The rest is for the state-of-the-world protocol.

	// version is the one to tell the server.
	version string
	// dropped has the names that were given up since the last response.
	dropped []string
	// doubtful has the names that the server may take for delivered, although they are not held.
	doubtful []string
}

// answer is the ACK or, with a detail, the NACK of a response.
type answer struct {
	version, nonce string
	detail         *statuspb.Status
}

func newAnswer(resp *response, verdict error) answer {
	a := answer{version: resp.version, nonce: resp.nonce}
	if verdict != nil {
		const maxDetail = 4096
		a.detail = status.New(codes.Internal, clip(verdict.Error(), maxDetail)).Proto()
	}
	return a
}

func (c *conversation) owe(a answer) {
	switch repeated := a.detail != nil && c.last.detail != nil && a.version == c.last.version; {
	case !repeated:
		c.notBefore = time.Time{}
	case len(c.answers) == 0:
		c.notBefore = time.Now().Add(rejectionPause)
	}
	c.last = a
	c.answers = append(c.answers[max(0, len(c.answers)+1-maxAnswers):], a)
}

// next returns what the next request is to ask for.
func (c *conversation) next(wanted interest) interest {
	if wanted.empty() && c.legacy {
		// An empty list is still the wildcard to a server that has heard no name, or ignored them as stale.
		return c.asked
	}
	return wanted
}

// ask records a request.
func (c *conversation) ask(i interest) {
	c.legacy = c.legacy || !c.opened && len(i.names) == 0
	c.opened, c.asked, c.explicit = true, i, c.explicit || len(i.names) > 0
}

// clip returns at most limit bytes of text, as valid UTF-8.
func clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}

package credentialinjector

import (
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/scrub"
	"github.com/sendling/sendling/internal/secret"
)

// The secrets that a credential can be made of.
const (
	mainPart = iota
	// userPart is a Basic user or an AWS access key ID.
	userPart
	sessionPart
	partCount
)

// These have the zero value for a part that the credential lacks.
type (
	handles [partCount]*secret.Handle[secret.Token]
	tokens  [partCount]*secret.Token
	values  [partCount]string
)

// credential is some secrets, and the form in which requests carry them.
type credential struct {
	form    form
	secrets handles
	// own is false for Envoy's credentials, which behave as they do there.
	own, scrubs, replay bool

	latest   atomic.Pointer[version]
	renewing sync.Mutex
}

// version is what is worked out once from the secrets' values, and not for each request.
type version struct {
	from   tokens
	values values
	inject injection
	// echoes is nil if nothing is to be kept out of replies.
	echoes *scrub.Set
	// hidden is each value, and then what the form makes of them.
	hidden [partCount + 1]history
}

// history is a text, and what it was before it last changed.
type history struct{ current, previous string }

// load returns the tokens, or the name of one that is missing.
func (c *credential) load() (loaded tokens, missing string, ok bool) {
	for part, handle := range &c.secrets {
		if handle == nil {
			continue
		}
		if loaded[part], ok = handle.Load(); !ok {
			return tokens{}, handle.Name(), false
		}
	}
	return loaded, "", true
}

// current loads on every call, since a token rotates and expires without the chain being rebuilt.
// If a secret is missing it reports false, with the last version if there was one.
func (c *credential) current(log *slog.Logger) (*version, bool) {
	loaded, _, ok := c.load()
	if latest := c.latest.Load(); !ok || latest != nil && latest.from == loaded {
		return latest, ok
	}
	// One at a time and loading again, so that versions follow each other as the values did.
	c.renewing.Lock()
	defer c.renewing.Unlock()
	loaded, _, ok = c.load()
	latest := c.latest.Load()
	if ok && (latest == nil || latest.from != loaded) {
		latest = c.succeed(latest, loaded, log)
		c.latest.Store(latest)
	}
	return latest, ok
}

func (c *credential) succeed(last *version, from tokens, log *slog.Logger) *version {
	v := &version{from: from}
	for part, token := range from {
		if token != nil {
			v.values[part] = token.Value()
		}
	}
	var encoded string
	if v.inject, encoded = c.form.bind(v.values); !c.scrubs {
		return v
	}
	if last != nil {
		v.hidden = last.hidden
	}
	var texts []string
	for i, text := range append(v.values[:], encoded) {
		if text != v.hidden[i].current {
			v.hidden[i] = history{current: text, previous: v.hidden[i].current}
			if i < partCount && len(text) < scrub.MinLength {
				log.Warn("the secret is too short to be told from other text, so an echo of it reaches the client; use a longer one, or set allow_echo",
					"secret", c.secrets[i].Name(), "min_length", scrub.MinLength)
			}
		}
		texts = append(texts, v.hidden[i].current, v.hidden[i].previous)
	}
	v.echoes = scrub.NewSet(texts...)
	return v
}

// name lists the secrets' names.
func (c *credential) name() string {
	var names []string
	for _, handle := range c.secrets {
		if handle != nil {
			names = append(names, handle.Name())
		}
	}
	return strings.Join(names, ",")
}

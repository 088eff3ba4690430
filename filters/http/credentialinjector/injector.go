package credentialinjector

import (
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// warningInterval keeps a missing secret from costing a log line for each request.
const warningInterval = 10 * time.Second

type injector struct {
	credential              *credential
	overwrite, allowMissing bool

	log      *slog.Logger
	warnings logging.Throttle

	injected, failed, alreadyExists *stats.Counter
	// replayed is nil unless the credential asks for replays.
	replayed *stats.Counter
}

// RoundTrip adds the credential to req, or refuses req for want of one.
func (f *injector) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	header := f.credential.header
	if !f.overwrite && req.Header.Has(header) {
		f.alreadyExists.Inc()
		return next.RoundTrip(req)
	}
	if req.Method == "TRACE" {
		// Its answer is the request as the upstream received it.
		f.failed.Inc()
		return message.LocalReply(req, 403, "TRACE cannot carry an injected credential.", "failed_to_inject_credential"), nil
	}
	if value, ok := f.credential.value(); ok {
		f.injected.Inc()
		if f.credential.replay {
			return f.sendAndReplay(req, next, value)
		}
		return f.send(req, next, value)
	}
	f.failed.Inc()
	if f.allowMissing {
		return next.RoundTrip(req)
	}
	f.warn()
	return message.LocalReply(req, 401, "Failed to inject credential.", "failed_to_inject_credential"), nil
}

// warn gives the operator the cause, which the client is not told.
func (f *injector) warn() {
	if f.warnings.Allow(warningInterval) {
		f.log.Warn("refusing requests: their credential has not arrived, is empty, or has expired",
			"secret", f.credential.token.Name())
	}
}

// credential is a token in the form of a header.
type credential struct {
	header, prefix string
	token          *secret.Handle[secret.Token]
	replay         bool
	latest         atomic.Pointer[prefixed]
}

// prefixed saves joining the prefix to one token again for each request.
type prefixed struct {
	from  *secret.Token
	value string
}

// value loads on every call, since a token rotates and expires without the chain being rebuilt.
func (c *credential) value() (*prefixed, bool) {
	token, ok := c.token.Load()
	if !ok {
		return nil, false
	}
	joined := c.latest.Load()
	if joined == nil || joined.from != token {
		joined = &prefixed{from: token, value: c.prefix + token.Value()}
		c.latest.Store(joined)
	}
	return joined, true
}

func (c *credential) apply(req *message.Request, value *prefixed) {
	req.Header.SetField(message.Field{Name: c.header, Value: value.value, Secrecy: message.Credential})
}

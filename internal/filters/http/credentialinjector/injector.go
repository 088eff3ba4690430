package credentialinjector

import (
	"log/slog"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// warningInterval keeps a lasting fault from costing a log line for each request.
const warningInterval = 10 * time.Second

// failureDetails is the %RESPONSE_CODE_DETAILS% of a request that this filter refuses.
const failureDetails = "failed_to_inject_credential"

type injector struct {
	credential              *credential
	overwrite, allowMissing bool

	log                                               *slog.Logger
	missingWarnings, echoWarnings, unreadableWarnings logging.Throttle

	injected, failed, alreadyExists *stats.Counter
	// These are nil unless the credential asks for replays, or for scrubbing.
	replayed, scrubbed, unreadable *stats.Counter
}

// RoundTrip adds the credential to req, or refuses req for want of one.
func (f *injector) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	c := f.credential
	current, held := c.current(f.log)
	if c.scrubs && req.IsTunnel() && !isWebSocket(req) {
		f.failed.Inc()
		return message.LocalReply(req, 403, unreadableTunnel, failureDetails), nil
	}
	switch place := c.form.place(req); {
	case place == absent:
		return f.forward(req, next, current)
	case place == taken && !f.overwrite:
		f.alreadyExists.Inc()
		return f.forward(req, next, current)
	}
	if method, echoes := c.echoingMethod(req); echoes {
		f.failed.Inc()
		return message.LocalReply(req, 403, method+" cannot carry an injected credential.", failureDetails), nil
	}
	if !held {
		f.failed.Inc()
		if f.allowMissing {
			return f.forward(req, next, current)
		}
		f.warnMissing()
		return message.LocalReply(req, 401, "Failed to inject credential.", failureDetails), nil
	}
	if form, ok := c.form.(preparer); ok {
		if refusal, err := form.prepare(req); refusal != nil || err != nil {
			f.failed.Inc()
			return refusal, err
		}
	}
	f.injected.Inc()
	if c.replay {
		return f.sendAndReplay(req, next, current)
	}
	return f.send(req, next, current)
}

// warnMissing gives the operator the cause, which the client is not told.
func (f *injector) warnMissing() {
	if _, name, ok := f.credential.load(); !ok && f.missingWarnings.Allow(warningInterval) {
		f.log.Warn("refusing requests: their credential has not arrived, is empty, or has expired", "secret", name)
	}
}

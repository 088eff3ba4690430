package gate

import (
	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// maxAudited keeps one client's long paths from crowding others' lines out of the log's buffer.
const maxAudited = 2048

type auditor struct {
	// lines is nil if there is no audit.
	lines           *accesslog.Lines
	allowed, denied *stats.Counter
}

// record takes a nil why for a request that the upstream answered.
func (a *auditor) record(v *visit, status int, why *refusal) {
	line := audit.Line{
		Time: v.start.UTC(), Caller: v.caller.name, Method: clip(v.method, maxAudited), Scheme: v.scheme,
		Path: clip(v.path, maxAudited), Upstream: v.entry.upstream, Rule: v.rule, Status: status,
	}
	if why == nil || why.allowed {
		a.allowed.Inc()
		line.Decision, line.Credentials = audit.Allow, v.entry.credentials
	} else {
		a.denied.Inc()
		line.Decision = audit.Deny
	}
	if a.lines == nil {
		return
	}
	line.Client = v.clientAddress()
	if v.to.Host != "" {
		line.Destination = v.target()
	}
	if why != nil {
		line.Reason, line.Detail, line.Fix = why.reason, why.cause, why.fix()
	}
	text := buffer.Get(0)
	defer text.Release()
	text.B = line.AppendTo(text.B)
	a.lines.Add(text.B)
}

// Package access lets callers in, decides what each may have, and keeps the record of that.
// SDS and HTTP both go through it.
package access

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"sync/atomic"

	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/tokenserver/catalog"
	"github.com/sendling/sendling/internal/tokenserver/grant"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// ErrBusy turns away a caller for whom there is no room.
var ErrBusy = errors.New("too many streams are open; try again later, or raise max_streams")

// Policy is one configuration's say on callers.
type Policy struct {
	Verifier   *identity.Verifier
	Grants     grant.List
	Catalog    *catalog.Catalog
	MaxCallers int64

	superseded chan struct{}
}

// Door applies the current policy. It is safe for concurrent use.
type Door struct {
	policy atomic.Pointer[Policy]
	// grants and refusals take the audit lines.
	grants, refusals slog.Handler
	// bearers counts the callers whose tokens are being verified.
	bearers atomic.Int64

	// strangers are the callers who came in without any grant.
	callers, strangers         *stats.Gauge
	granted, refused, overflow *stats.Counter
}

// NewDoor returns a door that needs a policy before its first caller.
func NewDoor(grants, refusals io.Writer, scope stats.Scope) *Door {
	return &Door{
		grants: newAuditHandler(grants), refusals: newAuditHandler(refusals),
		callers: scope.Gauge("streams_active"), strangers: scope.Gauge("streams_without_grant"),
		granted: scope.Counter("granted"), refused: scope.Counter("refused"), overflow: scope.Counter("streams_overflow"),
	}
}

// Enforce replaces the policy, and tells the callers that are in.
func (d *Door) Enforce(next *Policy) {
	next.superseded = make(chan struct{})
	if last := d.policy.Swap(next); last != nil {
		close(last.superseded)
	}
}

// Admit returns a caller, who must leave, unless the error is [ErrBusy]. After any other, which
// is that of [Caller.Verify], the caller is granted nothing.
func (d *Door) Admit(ctx context.Context, shown identity.Evidence) (*Caller, error) {
	c := &Caller{door: d, shown: shown}
	limit := d.policy.Load().MaxCallers
	// A place is taken only afterwards, so that an issuer's outage does not keep others out.
	if shown.Bearer != "" {
		defer d.bearers.Add(-1)
		if d.bearers.Add(1) > limit {
			d.overflow.Inc()
			return nil, ErrBusy
		}
	}
	err := c.Verify(ctx)
	// Whoever can merely connect must not crowd out those who have a grant.
	c.stranger = len(c.grants) == 0
	tooManyStrangers := c.stranger && d.strangers.Add(1) > (limit+3)/4
	if d.callers.Add(1) > limit || tooManyStrangers {
		d.overflow.Inc()
		c.Leave()
		return nil, ErrBusy
	}
	return c, err
}

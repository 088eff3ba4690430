package fault

import (
	"cmp"
	"math"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type filter struct {
	name string
	own  *faults

	delays, aborts, slowed, overflows *stats.Counter
	active                            *stats.Gauge
}

// RoundTrip injects what the request draws, if there is room for one more fault.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	chosen := extension.PerRoute(req, f.name, f.own)
	if !chosen.covers(req) {
		return next.RoundTrip(req)
	}
	plan := chosen.draw(req)
	if plan == (injection{}) {
		return next.RoundTrip(req)
	}
	if uint64(f.active.Add(1)) > chosen.maxActive.Load() {
		f.active.Add(-1)
		f.overflows.Inc()
		return next.RoundTrip(req)
	}
	resp, err := f.delayAndAbort(req, chosen, plan)
	// A request that was only delayed makes room before it goes on.
	if plan.kibibytes == 0 {
		f.active.Add(-1)
	}
	if resp == nil && err == nil {
		resp, err = next.RoundTrip(req)
	}
	if plan.kibibytes > 0 {
		f.slowed.Inc()
		if err == nil && resp.Body != nil {
			resp.Body = bodyedit.Throttle(req.Context(), resp.Body, bodyedit.NewPace(plan.kibibytes, bodyedit.DefaultInterval))
		}
		bodyedit.AfterExchange(resp, func(*message.Header, bool) { f.active.Add(-1) })
	}
	return resp, err
}

// injection is what happens to one request.
type injection struct {
	delay              time.Duration
	status, grpcStatus int
	kibibytes          uint64
}

func (f *faults) draw(req *message.Request) (plan injection) {
	if millis, given := f.delayMillis.of(req); given && f.delayChance.draw(req) {
		plan.delay = time.Duration(min(millis, math.MaxUint32)) * time.Millisecond
	}
	if f.abortChance.draw(req) {
		if status, given := f.httpStatus.of(req); given && status >= 200 && status < 600 {
			plan.status, plan.grpcStatus = int(status), message.GRPCStatusFor(int(status))
		} else if status, given := f.grpcStatus.of(req); given {
			plan.status, plan.grpcStatus = 200, int(min(status, math.MaxInt32))
		}
	}
	if pace, given := f.kibibytes.of(req); given && f.slowChance.draw(req) {
		plan.kibibytes = pace
	}
	return plan
}

// delayAndAbort returns neither a response nor an error if the request is to go on.
func (f *filter) delayAndAbort(req *message.Request, chosen *faults, plan injection) (*message.Response, error) {
	if plan.delay > 0 || plan.status != 0 {
		for key, value := range chosen.cfg.GetFilterMetadata().GetFields() {
			req.Info.SetMetadata(f.name, key, value)
		}
	}
	if plan.delay > 0 {
		f.delays.Inc()
		req.Info.Flags |= message.DelayInjected
		if err := backoff.Sleep(req.Context(), plan.delay); err != nil {
			return nil, err
		}
	}
	if plan.status == 0 {
		return nil, nil
	}
	f.aborts.Inc()
	req.Info.Flags |= message.FaultInjected
	body := cmp.Or(chosen.cfg.GetAbort().GetResponseBody(), "fault filter abort")
	return message.LocalReplyWithGRPCStatus(req, plan.status, plan.grpcStatus, body, "fault_filter_abort"), nil
}

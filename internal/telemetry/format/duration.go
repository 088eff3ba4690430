package format

import (
	"slices"
	"strings"
	"time"
)

// compileCommonDuration compiles COMMON_DURATION(START:END:PRECISION).
func compileCommonDuration(c call) reader {
	parts := strings.Split(c.argument, ":")
	if len(parts) == 2 {
		parts = append(parts, "ms")
	}
	var unit time.Duration
	if len(parts) == 3 {
		unit = map[string]time.Duration{"ms": time.Millisecond, "us": time.Microsecond, "ns": time.Nanosecond}[parts[2]]
	}
	if unit == 0 {
		c.fail("needs two points in time, and then ms, us or ns", "write it as in %COMMON_DURATION(DS_RX_BEG:US_RX_BEG:ms)%")
		return nil
	}
	from, to := timePoint(parts[0]), timePoint(parts[1])
	if from == nil || to == nil {
		return c.unrecorded(parts[slices.IndexFunc(parts, func(name string) bool { return timePoint(name) == nil })])
	}
	return func(in Input) value {
		start, end := from(in), to(in)
		if start.IsZero() || end.Before(start) {
			return value{}
		}
		return number(int64(end.Sub(start) / unit))
	}
}

// timePoint returns nil for a point that is not recorded.
func timePoint(name string) func(Input) time.Time {
	switch name {
	case "DS_RX_BEG":
		return func(in Input) time.Time { return in.Info.Start }
	case "US_RX_BEG":
		return func(in Input) time.Time { return in.Info.Upstream.Answered }
	case "DS_TX_END":
		return func(in Input) time.Time { return in.End }
	}
	return nil
}

func compileRequestDuration(c call) reader {
	if c.opts.OnRequestDuration == nil {
		return c.unrecorded("")
	}
	c.opts.OnRequestDuration()
	return func(in Input) value {
		if taken := in.Info.RequestDuration; taken != nil && taken.Load() > 0 {
			return number(time.Duration(taken.Load()).Milliseconds())
		}
		return value{}
	}
}

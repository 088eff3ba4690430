package route

import (
	"math"
	"strconv"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const defaultTimeout = 15 * time.Second

// timeLimits are a route's timeouts, apart from those of its retry policy.
type timeLimits struct {
	route time.Duration
	idle  optional[time.Duration]

	// streamLimited is true if the route has max_stream_duration, which the next three come from.
	streamLimited        bool
	maxStream, headerMax optional[time.Duration]
	headerOffset         time.Duration

	// legacyMax is max_grpc_timeout, under which grpc-timeout sets the route timeout.
	legacyMax    optional[time.Duration]
	legacyOffset time.Duration

	// usual is what most requests are told to expect, and usualText that in milliseconds.
	usual     time.Duration
	usualText string
}

func compileTimeLimits(cfg *routev3.RouteAction, retry *RetryPolicy) timeLimits {
	l := timeLimits{route: compile.Duration(cfg.GetTimeout(), defaultTimeout), idle: optionalDuration(cfg.GetIdleTimeout())}
	if stream := cfg.GetMaxStreamDuration(); stream != nil {
		// As in Envoy, this takes the place of the default timeout and of max_grpc_timeout.
		l.streamLimited, l.route = true, cfg.GetTimeout().AsDuration()
		l.maxStream = optionalDuration(stream.GetMaxStreamDuration())
		l.headerMax = optionalDuration(stream.GetGrpcTimeoutHeaderMax())
		l.headerOffset = stream.GetGrpcTimeoutHeaderOffset().AsDuration()
	} else {
		l.legacyMax, l.legacyOffset = optionalDuration(cfg.GetMaxGrpcTimeout()), cfg.GetGrpcTimeoutOffset().AsDuration()
	}
	l.usual = l.route
	if perTry := retry.PerTryTimeout; perTry > 0 && (l.route == 0 || perTry < l.route) {
		l.usual = perTry
	}
	l.usualText = millisecondsText(l.usual)
	return l
}

func optionalDuration(d *durationpb.Duration) optional[time.Duration] {
	return optional[time.Duration]{d.AsDuration(), d != nil}
}

// Timeout returns the time allowed from the end of req to the end of its response. Zero is no limit.
func (f *Forwarding) Timeout(req *message.Request) time.Duration {
	l := &f.limits
	if !l.legacyMax.set || !req.IsGRPC() {
		return l.route
	}
	timeout, _ := grpcTimeout(req)
	if l.legacyOffset < timeout {
		timeout -= l.legacyOffset
	}
	if limit := l.legacyMax.value; limit > 0 && (timeout == 0 || timeout > limit) {
		return limit
	}
	return timeout
}

// AnnounceTimeout tells the upstream how long it has: with envoyHeader in
// x-envoy-expected-rq-timeout-ms, and under max_grpc_timeout in grpc-timeout.
func (f *Forwarding) AnnounceTimeout(req *message.Request, timeout time.Duration, envoyHeader bool) {
	if envoyHeader {
		text := f.limits.usualText
		if timeout != f.limits.usual {
			text = millisecondsText(timeout)
		}
		req.Header.Set("x-envoy-expected-rq-timeout-ms", text)
	}
	if f.limits.legacyMax.set && req.IsGRPC() {
		setGRPCTimeout(req, timeout)
	}
}

// millisecondsText never says 0, which would mean no limit.
func millisecondsText(d time.Duration) string { return strconv.FormatInt(max(d.Milliseconds(), 1), 10) }

func (l *timeLimits) maxStreamDuration(req *message.Request) (time.Duration, bool) {
	if !l.headerMax.set {
		return l.maxStream.get()
	}
	timeout, ok := grpcTimeout(req)
	if !ok {
		return l.maxStream.get()
	}
	if l.headerMax.value > 0 {
		timeout = min(timeout, l.headerMax.value)
	}
	// A call with no time left ends at once, whereas zero would lift the limit.
	return max(timeout-l.headerOffset, time.Nanosecond), true
}

// passOnGRPCTimeout gives a gRPC upstream the limit that the proxy itself applies.
func (l *timeLimits) passOnGRPCTimeout(req *message.Request) {
	if l.streamLimited && req.IsGRPC() {
		if limit, _ := l.maxStreamDuration(req); limit > 0 {
			setGRPCTimeout(req, limit)
		}
	}
}

// maxGRPCTimeoutValue is the most that grpc-timeout's eight digits can say.
const maxGRPCTimeoutValue = 99_999_999

func grpcTimeout(req *message.Request) (time.Duration, bool) {
	text := req.Header.Get("grpc-timeout")
	if text == "" {
		return 0, false
	}
	unit := grpcTimeoutUnit(text[len(text)-1])
	n, err := strconv.ParseUint(text[:len(text)-1], 10, 32)
	if err != nil || unit == 0 || n > maxGRPCTimeoutValue {
		return 0, false
	}
	return min(time.Duration(n), math.MaxInt64/unit) * unit, true
}

func grpcTimeoutUnit(symbol byte) time.Duration {
	switch symbol {
	case 'H':
		return time.Hour
	case 'M':
		return time.Minute
	case 'S':
		return time.Second
	case 'm':
		return time.Millisecond
	case 'u':
		return time.Microsecond
	case 'n':
		return time.Nanosecond
	}
	return 0
}

func setGRPCTimeout(req *message.Request, timeout time.Duration) {
	for _, symbol := range []byte("mSMH") {
		if n := int64(timeout / grpcTimeoutUnit(symbol)); n <= maxGRPCTimeoutValue {
			req.Header.Set("grpc-timeout", strconv.FormatInt(max(n, 1), 10)+string(symbol))
			return
		}
	}
}

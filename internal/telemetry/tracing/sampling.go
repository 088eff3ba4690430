package tracing

import (
	"cmp"
	"math/rand/v2"
	"strconv"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// reason is why the connection manager would have a request traced.
type reason uint8

const (
	notTraceable reason = iota
	randomlySampled
	serviceForced
	clientForced
	reasonCount
)

// String returns the name of the reason's counter.
func (r reason) String() string {
	return [...]string{"not_traceable", "random_sampling", "service_forced", "client_enabled"}[r]
}

const (
	requestIDHeader = "x-request-id"
	// A request ID holds its reason in place of a UUID's version, as one of reasonDigits.
	uuidLength, reasonPosition = 36, 14
	reasonDigits               = "49ab"
)

// IDUse says what part x-request-id plays in tracing.
type IDUse struct {
	// HoldsReason writes the decision into the ID, and takes it from an ID that has one.
	HoldsReason bool
	// DecidesSampling draws the lot from the ID. Without it every request is offered to the tracer.
	DecidesSampling bool
}

// ForgetReason keeps an untrusted client's ID from forcing a trace.
func (u IDUse) ForgetReason(header *message.Header) {
	if u.reason(header.Get(requestIDHeader)) != notTraceable {
		u.record(header, notTraceable)
	}
}

func (u IDUse) reason(id string) reason {
	if !u.HoldsReason || len(id) != uuidLength {
		return notTraceable
	}
	return reason(max(0, strings.IndexByte(reasonDigits, id[reasonPosition])))
}

func (u IDUse) record(header *message.Header, why reason) {
	if id := header.Get(requestIDHeader); u.HoldsReason && len(id) == uuidLength && !header.IsCredential(requestIDHeader) {
		header.Set(requestIDHeader, id[:reasonPosition]+reasonDigits[why:why+1]+id[reasonPosition+1:])
	}
}

// shares are the parts of all requests that may be traced.
type shares struct{ client, random, overall runtimekeys.FractionValue }

func compileShares(s compile.Scope, client, random, overall *typev3.FractionalPercent) shares {
	follow := func(key string, share *typev3.FractionalPercent) runtimekeys.FractionValue {
		all := &typev3.FractionalPercent{Numerator: 100}
		return runtimekeys.Fraction(s, &corev3.RuntimeFractionalPercent{RuntimeKey: key, DefaultValue: cmp.Or(share, all)})
	}
	return shares{follow("tracing.client_enabled", client), follow("tracing.random_sampling", random), follow("tracing.global_enabled", overall)}
}

// decide goes by the request's ID, so that proxies with the same shares agree.
func (u IDUse) decide(header *message.Header, shares *shares) reason {
	if !u.DecidesSampling {
		return randomlySampled
	}
	const digits, lots, millionthsEach = 8, 10_000, 100
	id := header.Get(requestIDHeader)
	number, err := strconv.ParseUint(id[:min(digits, len(id))], 16, 32)
	if err != nil || len(id) < digits {
		return notTraceable
	}
	lot, given := number%lots*millionthsEach, u.reason(id)
	why := given
	switch {
	case given != notTraceable:
	case header.Has("x-client-trace-id") && shares.client.Load().Includes(rand.Uint64()):
		why = clientForced
	case header.Has("x-envoy-force-trace"):
		why = serviceForced
	case shares.random.Load().Includes(lot):
		why = randomlySampled
	}
	if !shares.overall.Load().Includes(lot) {
		why = notTraceable
	}
	if why != given {
		u.record(header, why)
	}
	return why
}

package balancer

import (
	"math"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// slowStart raises the weight of a host that has just become healthy, over a window.
type slowStart struct {
	window     time.Duration
	aggression runtimekeys.FloatValue
	// floor is the least part of its weight that a host has.
	floor float64
}

// slowStartConfig is what the two messages of that name have in common.
type slowStartConfig interface {
	GetSlowStartWindow() *durationpb.Duration
	GetAggression() *corev3.RuntimeDouble
	GetMinWeightPercent() *typev3.Percent
}

// compileSlowStart is given the position of the message that holds cfg. It returns nil if there is no window.
func compileSlowStart(s compile.Scope, cfg slowStartConfig) *slowStart {
	window := compile.Duration(cfg.GetSlowStartWindow(), 0)
	if window <= 0 {
		return nil
	}
	aggression := 1.0
	if given := cfg.GetAggression(); given != nil {
		if aggression = given.GetDefaultValue(); aggression <= 0 || math.IsNaN(aggression) {
			s.Field("slow_start_config").Field("aggression").Field("default_value").Warn("it is not above 0, so 1 is used")
		}
	}
	ramp := &slowStart{window: window, floor: 0.1, aggression: runtimekeys.Float(s, cfg.GetAggression().GetRuntimeKey(), aggression)}
	if least := cfg.GetMinWeightPercent(); least != nil {
		ramp.floor = least.GetValue() / 100
	}
	return ramp
}

// factor is the part of its weight that a host has after being healthy for so long.
func (s *slowStart) factor(age time.Duration) float64 {
	if age >= s.window {
		return 1
	}
	progress := float64(max(age, time.Millisecond)) / float64(s.window)
	if aggression := s.aggression.Load(); aggression > 0 {
		progress = math.Pow(progress, 1/aggression)
	}
	return max(progress, s.floor)
}

// youngest returns when the last of members became healthy, or zero if they all did together,
// since that leaves their shares as they are.
func youngest[H Host](members []Member[H]) time.Time {
	if !slices.ContainsFunc(members, func(m Member[H]) bool { return !m.HealthySince.Equal(members[0].HealthySince) }) {
		return time.Time{}
	}
	return slices.MaxFunc(members, func(a, b Member[H]) int { return a.HealthySince.Compare(b.HealthySince) }).HealthySince
}

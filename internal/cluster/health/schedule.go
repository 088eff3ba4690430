package health

import (
	"math/rand/v2"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// schedule says when checks run, and how many it takes to change a state.
type schedule struct {
	timeout                              time.Duration
	healthyThreshold, unhealthyThreshold uint32
	reuseConnection                      bool

	// Each is the pause after a check. An edge is a result that has yet to reach its threshold.
	healthy, unhealthy, healthyEdge, unhealthyEdge time.Duration
	noTraffic, noTrafficHealthy                    time.Duration

	initialJitter, jitter time.Duration
	jitterPercent         uint32
}

func compileSchedule(cfg *corev3.HealthCheck) schedule {
	interval := cfg.GetInterval().AsDuration()
	unhealthy := compile.Duration(cfg.GetUnhealthyInterval(), interval)
	noTraffic := compile.Duration(cfg.GetNoTrafficInterval(), time.Minute)
	return schedule{
		timeout:            cfg.GetTimeout().AsDuration(),
		healthyThreshold:   cfg.GetHealthyThreshold().GetValue(),
		unhealthyThreshold: cfg.GetUnhealthyThreshold().GetValue(),
		reuseConnection:    compile.Bool(cfg.GetReuseConnection(), true),
		healthy:            interval,
		unhealthy:          unhealthy,
		healthyEdge:        compile.Duration(cfg.GetHealthyEdgeInterval(), interval),
		unhealthyEdge:      compile.Duration(cfg.GetUnhealthyEdgeInterval(), unhealthy),
		noTraffic:          noTraffic,
		noTrafficHealthy:   compile.Duration(cfg.GetNoTrafficHealthyInterval(), noTraffic),
		initialJitter:      cfg.GetInitialJitter().AsDuration(),
		jitter:             cfg.GetIntervalJitter().AsDuration(),
		jitterPercent:      cfg.GetIntervalJitterPercent(),
	}
}

func (s *schedule) firstDelay() time.Duration { return upTo(s.initialJitter) }

func (s *schedule) delayAfter(pass, edge, hadTraffic bool) time.Duration {
	var pause time.Duration
	switch {
	case !hadTraffic && pass && !edge:
		pause = s.noTrafficHealthy
	case !hadTraffic:
		pause = s.noTraffic
	case pass && edge:
		pause = s.healthyEdge
	case pass:
		pause = s.healthy
	case edge:
		pause = s.unhealthyEdge
	default:
		pause = s.unhealthy
	}
	return max(pause+upTo(pause/100*time.Duration(s.jitterPercent))+upTo(s.jitter), pause, time.Millisecond)
}

func upTo(limit time.Duration) time.Duration { return rand.N(max(limit, 1)) }

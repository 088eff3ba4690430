package overload

import (
	"errors"
	"log/slog"
	"math"
	"slices"
	"strconv"

	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"
	connectionsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/downstream_connections/v3"
	fixedheapv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/fixed_heap/v3"
	injectedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/injected_resource/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/textfile"
)

// monitor measures one resource. Only the manager's goroutine uses it once it is compiled.
type monitor struct {
	name    string
	measure func() (pressure float64, err error)
	// onset is the lowest pressure at which any trigger acts.
	onset float64
	// pressure is the last good measurement, where 1 is all of the resource.
	pressure float64
	failing  bool

	percent  *stats.Gauge
	failures *stats.Counter
}

func (m *Manager) compileMonitors(s compile.Scope, scope stats.Scope, list []*overloadv3.ResourceMonitor) {
	for i, cfg := range list {
		at, name := s.Index(i), cfg.GetName()
		if m.monitorNamed(name) != nil {
			at.Field("name").Failf("give each a name of its own", "another resource monitor is named %q", name)
		}
		own := scope.Sub(name)
		resource := &monitor{name: name, onset: math.Inf(1), percent: own.Gauge("pressure"), failures: own.Counter("failed_updates")}
		m.monitors = append(m.monitors, resource)

		at, packed := at.Field("typed_config"), cfg.GetTypedConfig()
		connections, heap, injected := &connectionsv3.DownstreamConnectionsConfig{}, &fixedheapv3.FixedHeapConfig{}, &injectedv3.InjectedResourceConfig{}
		switch {
		case packed.MessageIs(connections) && compile.Unpack(at, packed, connections):
			if m.monitoredLimit > 0 {
				at.Fail("connections are limited twice", "keep one such resource monitor")
			}
			m.monitoredLimit = uint64(connections.GetMaxActiveDownstreamConnections())
			resource.measure = func() (float64, error) { return float64(m.connections.Load()) / float64(m.monitoredLimit), nil }
		case packed.MessageIs(heap) && compile.Unpack(at, packed, heap):
			resource.measure = compileHeap(at, heap, resource).measure
		case packed.MessageIs(injected) && compile.Unpack(at, packed, injected):
			resource.measure = func() (float64, error) { return readPressure(injected.GetFilename()) }
		default:
			at.Failf("use the type of downstream_connections, fixed_heap or injected_resource",
				"type %q is not supported as a resource monitor", compile.TypeName(packed))
		}
	}
}

func (m *Manager) monitorNamed(name string) *monitor {
	if i := slices.IndexFunc(m.monitors, func(other *monitor) bool { return other.name == name }); i >= 0 {
		return m.monitors[i]
	}
	return nil
}

func (r *monitor) refresh(log *slog.Logger) {
	pressure, err := r.measure()
	if err != nil {
		if !r.failing {
			log.Warn("cannot measure a resource; its last pressure stands", "monitor", r.name, "error", err)
		}
		r.failing = true
		r.failures.Inc()
		return
	}
	r.pressure, r.failing = pressure, false
	r.percent.Set(int64(pressure * 100))
}

func readPressure(file string) (float64, error) {
	text, err := compile.ReadFile(file)
	if err != nil {
		return 0, err
	}
	pressure, err := strconv.ParseFloat(textfile.Trim(string(textfile.Decode(text))), 64)
	if err != nil || math.IsNaN(pressure) || pressure < 0 || pressure > 1 {
		return 0, errors.New(file + " does not hold a number from 0 to 1")
	}
	return pressure, nil
}

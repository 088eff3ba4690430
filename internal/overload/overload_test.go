package overload

import (
	"testing"

	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func TestRefusals(t *testing.T) {
	const heapType = "[type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig]"
	const heap = `resource_monitors { name: "heap" typed_config { ` + heapType + ` { max_heap_size_bytes: 1 } } } `
	const shrink = `actions { name: "envoy.overload_actions.shrink_heap" `
	for text, want := range map[string]string{
		heap + heap: "another resource monitor is named",
		`resource_monitors { name: "a" typed_config { ` + heapType + ` {} } }`:                                    "one limit above zero",
		`resource_monitors { name: "a" }`:                                                                         "not supported as a resource monitor",
		`actions { name: "envoy.overload_actions.reduce_timeouts" }`:                                              "is not supported",
		`loadshed_points { name: "envoy.load_shed_points.http1_server_abort_dispatch" }`:                          "is not supported",
		shrink + `triggers { name: "absent" threshold {} } }`:                                                     "no resource monitor is named",
		shrink + "} " + shrink + "}":                                                                              "configured twice",
		heap + shrink + `triggers { name: "heap" scaled { scaling_threshold: 0.5 saturation_threshold: 0.5 } } }`: "is not below",
		"refresh_interval {}": "under a millisecond",
	} {
		resource := compiletest.NewResource(t)
		new(Manager).Configure(resource.Scope(), new(stats.Store).Root(), compiletest.Parse(t, &overloadv3.OverloadManager{}, text))
		compiletest.WantProblem(t, resource, want)
	}
}

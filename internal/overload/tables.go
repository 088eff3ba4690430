package overload

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"
	connectionsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/downstream_connections/v3"
	fixedheapv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/fixed_heap/v3"
	injectedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/injected_resource/v3"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&overloadv3.OverloadManager{}, "refresh_interval", "resource_monitors", "actions", "loadshed_points").
			Harmless("it only serves reset_high_memory_stream, which is refused", "buffer_factory_config"),
		support.Honour(&overloadv3.ResourceMonitor{}, "name", "typed_config"),
		support.Honour(&overloadv3.OverloadAction{}, "name", "triggers", "typed_config"),
		support.Honour(&overloadv3.LoadShedPoint{}, "name", "triggers"),
		support.Honour(&overloadv3.Trigger{}, "name", "threshold", "scaled"),
		support.Honour(&overloadv3.ThresholdTrigger{}, "value"),
		support.Honour(&overloadv3.ScaledTrigger{}, "scaling_threshold", "saturation_threshold"),
		support.Honour(&overloadv3.ShrinkHeapConfig{}, "timer_interval", "max_unfreed_memory_bytes"),
		support.Honour(&connectionsv3.DownstreamConnectionsConfig{}, "max_active_downstream_connections"),
		support.Honour(&fixedheapv3.FixedHeapConfig{}, "max_heap_size_bytes", "max_heap_size_bytes_runtime"),
		support.Honour(&corev3.RuntimeUInt64{}, "default_value", "runtime_key"),
		support.Honour(&injectedv3.InjectedResourceConfig{}, "filename"),
	}
}

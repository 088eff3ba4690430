package e2e

import "testing"

func TestOverloadTriggeredByConnections(t *testing.T) {
	t.Parallel()
	const monitor, action = "envoy.resource_monitors.global_downstream_max_connections", "envoy.overload_actions.stop_accepting_requests"
	p := startProxy(t, overloadBootstrap("overload_manager: "+mapping("refresh_interval: 0.01s",
		"resource_monitors: "+list(extension(monitor, "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig", "max_active_downstream_connections: 4")),
		"actions: [{name: "+action+", triggers: [{name: "+monitor+", threshold: {value: 0.4}}]}]"), overloadListener("in")))
	kept := overloadHold(p, "in")
	p.waitStat("overload."+monitor+".pressure", 25)
	kept.ask().want(t, 200, "ok")

	second := dialRaw(t, p.address("in"))
	eventually(t, "requests are shed", func() bool { return kept.ask().body == "envoy overloaded" })
	_ = second.Close()
	eventually(t, "requests are served again", func() bool { return kept.ask().status == 200 })
}

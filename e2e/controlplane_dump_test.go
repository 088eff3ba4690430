package e2e

import "testing"

// The harness searches the log and the admin pages for the tokens when the proxy stops.
func TestTheCredentialsOfADiscoveredSourceStayHidden(t *testing.T) {
	t.Parallel()
	source := func(metadata string) string {
		return "{initial_fetch_timeout: 0.1s, api_config_source: {api_type: GRPC, grpc_services: [" + mapping(
			`google_grpc: {target_uri: "unix://`+socketPath(t)+`", stat_prefix: s, call_credentials: [{access_token: `+newSecret()+"}]}",
			"initial_metadata: [{key: x-key, value: "+metadata+"}]") + "]}}"
	}
	plane := startControlPlane(t)
	plane.set("1",
		cluster{name: "good"}.withEDS(source(newSecret())).resource(),
		cluster{name: "bad"}.withEDS(source(newSecret()+"%")).resource(),
		listener{}.withRDS("routes", source(newSecret())).resource())
	p := startProxy(t, plane.bootstrap(modeADS).String())
	nack := plane.waitNack(cdsType, "1")
	wantContains(t, "the NACK", nack, "initial_metadata[0].value")
	wantNoSecret(t, "the NACK", nack)
	wantContains(t, "/config_dump", p.admin("/config_dump").body, "x-key", "[redacted]")
}

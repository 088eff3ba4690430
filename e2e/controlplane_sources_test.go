package e2e

import (
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// fromPatientSDS is fromSDS with a back-off that runs to years, and no bound on the wait.
func fromPatientSDS(name string) string {
	service := strings.Replace(neverAgain, "cluster_name: xds", "cluster_name: sds", 1)
	return "{name: " + name + ", sds_config: {initial_fetch_timeout: 0s, api_config_source: {api_type: GRPC, grpc_services: [" + service + "]}}}"
}

func TestTheSourceOfATokenIsHurriedWhileADSNeedsIt(t *testing.T) {
	t.Parallel()
	plane, sds, up, token := startControlPlane(t), startSDS(t), startUpstream(t, nil), newSecret()
	xds := plane.cluster(modeADS)
	xds.filters = bearerInjector(fromPatientSDS("plane-token"))
	sds.pushToken("plane-token", token)
	sds.stop()
	plane.demandToken(token)
	pushVersion(plane, up, "1")
	p := launchProxy(t, bootstrap{clusters: []cluster{xds, sds.cluster()}, fields: adsThrough("{envoy_grpc: {cluster_name: xds}}")}.String())
	eventually(t, "the SDS server is tried again", func() bool { return p.stat("sds.plane-token.update_failure") > 1 })
	sds.start()
	p.waitReady()

	// The wait for the SDS server has begun by the time that the token is refused.
	failures := p.stat("sds.plane-token.update_failure")
	sds.stop()
	eventually(t, "the SDS stream is lost", func() bool { return p.stat("sds.plane-token.update_failure") > failures })
	token = newSecret()
	plane.demandToken(token)
	plane.restart()
	p.waitStat("control_plane.locked_out", 1)
	pushVersion(plane, up, "2")
	sds.pushToken("plane-token", token)
	sds.start()
	waitServing(t, p.client(h1), "2")
}

func TestADiscoverySourceMustNameAStaticCluster(t *testing.T) {
	t.Parallel()
	plane, sds, up := startControlPlane(t), startSDS(t), startUpstream(t, nil)
	plane.set("1", sds.cluster().resource(), up.cluster(h1).resource(), listener{filters: bearerInjector(fromSDS("t"))}.resource())
	launchProxy(t, plane.bootstrap(modeADS).String())
	wantContains(t, "the NACK", plane.waitNack(ldsType, "1"), `cluster "sds" comes from CDS`, "static_resources.clusters")
}

func TestAControlPlaneThatQuotesPartOfItsTokenIsRedacted(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	plane.stop()
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		token := strings.TrimPrefix(metadata.ValueFromIncomingContext(stream.Context(), "authorization")[0], "token=")
		return status.Errorf(codes.Unauthenticated, "refused %s and %s...", token, token[:len(token)-4])
	}))
	serveGRPC(server, plane.listen(plane.address))
	t.Cleanup(server.Stop)
	config := plane.bootstrap(modeADS)
	config.clusters[0].filters = []string{injector("{name: t}", `header_value_prefix: "token="`)}
	config.secrets = []string{staticToken("t", inline(newSecret()))}
	launchProxy(t, config.String()).waitLog("refused [redacted] and [redacted]...")
}

// fromFiles is a bootstrap that takes clusters and listeners from files.
func fromFiles(cds, lds string) string {
	return bootstrap{fields: "dynamic_resources: " + mapping(
		"cds_config: {path_config_source: {path: "+cds+"}}", "lds_config: {path_config_source: {path: "+lds+"}}")}.String()
}

func TestUnknownFieldsInAFileFollowTheFlags(t *testing.T) {
	t.Parallel()
	newer := startUpstream(t, nil).cluster(h1)
	newer.fields = "from_the_future: 1"
	config := fromFiles(
		writeFile(t, "cds.yaml", "resources: "+list(newer.resource())),
		writeFile(t, "lds.yaml", "resources: "+list(listener{}.resource())))
	for flags, refused := range map[string]bool{
		"": true, "--allow-unknown-static-fields": false, "--ignore-unknown-dynamic-fields": false,
		"--allow-unknown-static-fields --reject-unknown-dynamic-fields": true,
	} {
		out, err := sendling(t, append(strings.Fields(flags), "--mode", "validate", "--config-yaml", config)...).CombinedOutput()
		named := strings.Contains(string(out), "from_the_future")
		if (err != nil) != refused || named == strings.Contains(flags, "ignore") {
			t.Errorf("with %q: %v\n%s", flags, err, out)
		}
	}
}

func TestASlipThatEmptiesAFileIsLogged(t *testing.T) {
	t.Parallel()
	cds := writeFile(t, "cds.yaml", "resources: "+list(startUpstream(t, nil).cluster(h1).resource())+"\nresources: []")
	lds := writeFile(t, "lds.yaml", "resource: "+list(listener{}.resource()))
	p := launchProxy(t, fromFiles(cds, lds), "--allow-unknown-static-fields")
	p.waitLog("cds.yaml:1", "a key comes again")
	p.waitLog("lds.yaml:1", "did you mean resources?")
}

func TestAListenerFileMayChangeBeforeItsClusterFile(t *testing.T) {
	t.Parallel()
	cds, lds := writeFile(t, "cds.yaml", "resources: []"), writeFile(t, "lds.yaml", "resources: []")
	p := startProxy(t, fromFiles(cds, lds))
	swapFile(t, lds, "resources: "+list(listener{}.resource()))
	p.waitStat("listener_manager.lds.update_rejected", 1)
	swapFile(t, cds, "resources: "+list(startUpstream(t, nil).cluster(h1).resource()))
	p.waitStat("listener_manager.total_listeners_active", 1)
	p.client(h1).get("/").want(t, http.StatusOK, "ok")
}

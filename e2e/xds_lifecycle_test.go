package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/config"
	embedded "github.com/sendling/sendling/proxy"
)

// embed runs a proxy inside the test, for what only its Go API shows.
func embed(t *testing.T, b bootstrap, opts ...embedded.Option) *embedded.Proxy {
	p := must(embedded.Start(context.Background(), must(config.Read(config.Source{YAML: b.String()}))(t), opts...))(t)
	t.Cleanup(p.Close)
	return p
}

func waitForVersion(t *testing.T, p *embedded.Proxy, typeURL, version string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := p.WaitForVersion(ctx, typeURL, version); err != nil {
		t.Fatal(err)
	}
}

func saysAt(name, address, text string) string {
	return listener{name: name, address: address, routes: []string{routeSaying(text)}}.resource()
}

func TestAListenerMovesBetweenLoopbackAndEveryAddress(t *testing.T) {
	t.Parallel()
	plane, loopback := startControlPlane(t), reservedAddress(t)
	every := strings.Replace(loopback, "127.0.0.1", "0.0.0.0", 1)
	p := embed(t, plane.bootstrap(modeADS))
	for i, step := range []struct{ name, address string }{{"in", loopback}, {"in", every}, {"renamed", loopback}} {
		version := fmt.Sprint("v", i)
		plane.set(version, saysAt(step.name, step.address, version))
		waitForVersion(t, p, ldsType, version)
		wantEqual(t, "address", p.ListenerAddr(step.name).String(), step.address)
		newClient(t, loopback, h1, nil).get("/").want(t, 200, version)
	}
}

func TestAListenerBindsOnceItsPortIsFree(t *testing.T) {
	t.Parallel()
	plane, address := startControlPlane(t), reservedAddress(t)
	occupant := must(net.Listen("tcp4", address))(t)
	defer occupant.Close()
	plane.set("1", saysAt("in", address, "bound"))
	p := embed(t, plane.bootstrap(modeADS))
	wantContains(t, "the NACK", plane.waitNack(ldsType, "1"), "cannot listen on "+address)

	_ = occupant.Close()
	waitNotListening(t, address)
	plane.set("2", saysAt("in", address, "bound"))
	waitForVersion(t, p, ldsType, "2")
	newClient(t, address, h1, nil).get("/").want(t, 200, "bound")
}

func TestAKeptSocketTakesItsNewMode(t *testing.T) {
	t.Parallel()
	plane, path := startControlPlane(t), socketPath(t)
	p := embed(t, plane.bootstrap(modeADS))
	push := func(version string, mode int) fs.FileMode {
		plane.set(version, strings.Replace(saysAt("in", path, "hello"), "pipe: {", fmt.Sprintf("pipe: {mode: %d, ", mode), 1))
		waitForVersion(t, p, ldsType, version)
		return must(os.Stat(path))(t).Mode().Perm()
	}
	usual := push("1", 0)
	wantEqual(t, "the wider mode", push("2", 0o666), 0o666)
	wantEqual(t, "the narrower mode", push("3", 0o600), 0o600)
	wantEqual(t, "the default mode", push("4", 0), usual)
}

func TestAKeptSocketCannotChangeItsFamilies(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	withCompat := func(compat bool) string {
		return strings.Replace(saysAt("in", "127.0.0.1:80", "hello"), socketAddress("127.0.0.1:80"),
			fmt.Sprintf(`{socket_address: {address: "::", port_value: 80, ipv4_compat: %t}}`, compat), 1)
	}
	plane.set("1", withCompat(true))
	waitForVersion(t, embed(t, plane.bootstrap(modeADS), embedded.WithFreePorts()), ldsType, "1")
	plane.set("2", withCompat(false))
	wantContains(t, "the NACK", plane.waitNack(ldsType, "2"), "ipv4_compat")
}

func TestListenersFromAFileMayNameClustersFromAServer(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	plane.set("1", startNamedUpstream(t, "discovered").cluster(h1).resource())
	b := plane.bootstrap(modeXDS)
	b.fields = "dynamic_resources: " + mapping("cds_config: "+modeXDS.source("initial_fetch_timeout: 0s"),
		"lds_config: {path_config_source: {path: "+writeFile(t, "lds.yaml", "resources: "+list(listener{}.resource()))+"}}")
	startProxy(t, b.String()).client(h1).get("/").want(t, 200, "discovered")
}

func TestWaitForVersionPassesOverWhatDidNotChange(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane := startControlPlane(t)
		p := embed(t, plane.bootstrap(mode))
		for _, version := range []string{"v1", "v2"} {
			plane.set(version,
				listener{}.withRDS("changing", mode.source()).resource(), routesResource("changing", routeSaying(version)),
				listener{name: "other"}.withRDS("constant", mode.source()).resource(), routesResource("constant", routeSaying("same")))
			waitForVersion(t, p, rdsType, version)
			newClient(t, p.ListenerAddr("in").String(), h1, nil).get("/").want(t, 200, version)
		}
	})
}

func TestWaitForVersionWaitsForAFilterToWarm(t *testing.T) {
	t.Parallel()
	plane, sds, up := startControlPlane(t), startSDS(t), startNamedUpstream(t, "up")
	const injectorType = "type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector"
	push := func(version, secret string) {
		slot := mapping("name: inject", "config_discovery: "+mapping("config_source: "+modeADS.source(), "type_urls: "+list(injectorType)))
		filter := injector(fromSDS(secret, "initial_fetch_timeout: 0s"))
		plane.set(version, listener{filters: []string{slot}}.resource(),
			xdsResource(ecdsType, filter))
	}
	sds.pushToken("first", newSecret())
	push("1", "first")
	p := embed(t, plane.bootstrap(modeADS, sds.cluster(), up.cluster(h1)))
	waitForVersion(t, p, ecdsType, "1")

	push("2", "second")
	plane.waitAck(ecdsType, "2")
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := p.WaitForVersion(ctx, ecdsType, "2"); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), `"second"`) {
		t.Fatalf("error = %v, want a wait for the new filter's secret", err)
	}
	token := newSecret()
	sds.pushToken("second", token)
	waitForVersion(t, p, ecdsType, "2")
	newClient(t, p.ListenerAddr("in").String(), h1, nil).get("/").want(t, 200, "up")
	wantEqual(t, "the token", up.last(t).Header.Get("Authorization"), token)
}

func TestUpdatesLeaveNoStatisticsBehind(t *testing.T) {
	t.Parallel()
	plane, up := startControlPlane(t), startNamedUpstream(t, "up")
	plane.set("empty")
	p := startProxy(t, plane.bootstrap(modeADS).String(), "--drain-time-s", "0")
	for round := range 5 {
		name := fmt.Sprint("passing", round)
		c := up.cluster(h1).withEDS(modeADS.source())
		c.name = name
		l := strings.Replace(listener{name: name}.withRDS(name, modeADS.source()).resource(), "filter_chains", "stat_prefix: "+name+", filter_chains", 1)
		plane.set(name, l, routesResource(name, routeAllTo(name)), c.resource(), endpointsResource(name, up.address()))
		client := p.waitListenerUp(name)
		eventually(t, "the cluster serves", func() bool { return client.get("/").body == "up" })
	}
	plane.set("gone")
	eventually(t, "the statistics are gone", func() bool {
		return !slices.ContainsFunc(strings.Split(p.admin("/stats").body, "\n"), func(line string) bool { return strings.Contains(line, "passing") })
	})
}

func TestQuittingAtEachStageOfStartUp(t *testing.T) {
	t.Parallel()
	forever := modeADS.source("initial_fetch_timeout: 0s")
	for waitingFor, resources := range map[string][]string{
		"clusters":            nil,
		"endpoint assignment": {cluster{}.withEDS(forever).resource()},
		"route configuration": {listener{}.withRDS("absent", forever).resource()},
	} {
		t.Run(waitingFor, func(t *testing.T) {
			t.Parallel()
			plane := startControlPlane(t)
			if resources != nil {
				plane.set("1", resources...)
			}
			p := embed(t, plane.bootstrap(modeADS))
			admin := newClient(t, p.AdminAddr().String(), h1, nil)
			eventually(t, "the proxy waits", func() bool { return strings.Contains(admin.get("/ready/waiting").body, waitingFor) })
			admin.do(admin.request("POST", "/quitquitquit", nil)).want(t, 200, "OK\n")
			receive(t, "the end of the proxy", p.Done())
		})
	}
}

func TestAChainOutlivesTheDiscardedVersionThatCompiledIt(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	source := modeADS.source("initial_fetch_timeout: 0s")
	kept, routes := listener{}.withRDS("kept", source), routesResource("kept", routeSaying("kept"))
	neverWarm := "default_filter_chain: {filters: " + list(listener{}.withRDS("absent", source).network) + "}, "
	plane.set("1", saysAt("in", "", "first"))
	p := embed(t, plane.bootstrap(modeADS))
	waitForVersion(t, p, ldsType, "1")

	plane.set("2", strings.Replace(kept.resource(), "filter_chains", neverWarm+"filter_chains", 1), routes)
	plane.waitAck(ldsType, "2")
	newClient(t, p.ListenerAddr("in").String(), h1, nil).get("/").want(t, 200, "first")

	plane.set("3", kept.resource(), routes)
	waitForVersion(t, p, ldsType, "3")
	plane.set("4", kept.resource(), routesResource("kept", routeSaying("still followed")))
	waitForVersion(t, p, rdsType, "4")
	newClient(t, p.ListenerAddr("in").String(), h1, nil).get("/").want(t, 200, "still followed")
}

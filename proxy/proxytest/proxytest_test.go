package proxytest_test

import (
	"strings"
	"testing"
	"time"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"

	"github.com/sendling/sendling/proxy"
	"github.com/sendling/sendling/proxy/proxytest"
)

func static(routing string) string {
	return "static_resources: {listeners: [{" + listenerFields(routing) + "}]}\n"
}

func TestEveryAddressIsAFreeLoopbackPort(t *testing.T) {
	plane := startControlPlane(t)
	plane.set(t, "1", listenerResource(saying("hello")), clusterResource("up", 1))
	const admin = "admin: {address: {socket_address: {address: 127.0.0.2, port_value: 9901}}}\n"
	taken := make(map[string]bool)
	for _, yaml := range []string{
		static(saying("hello")), static(saying("hello")) + admin, static(saying("hello")) + "admin: {}",
		plane.bootstrap("GRPC"), plane.bootstrap("GRPC") + admin,
	} {
		p := proxytest.Start(t, yaml)
		p.WaitReady()
		wantBody(t, p.URL("in"), "hello")
		wantBody(t, "http://"+p.AdminAddr()+"/ready", "LIVE\n")
		for _, address := range []string{p.Addr("in"), p.AdminAddr()} {
			if taken[address] || !strings.HasPrefix(address, "127.0.0.1:") || strings.HasSuffix(address, ":80") || strings.HasSuffix(address, ":9901") {
				t.Errorf("the address %s is no free loopback port", address)
			}
			taken[address] = true
		}
	}
}

func TestVersionsServeOrAreRejected(t *testing.T) {
	for _, protocol := range []string{"GRPC", "DELTA_GRPC"} {
		t.Run(protocol, func(t *testing.T) {
			plane := startControlPlane(t)
			p := proxytest.Start(t, plane.bootstrap(protocol))
			wantBody(t, "http://"+p.AdminAddr()+"/ready", "PRE_INITIALIZING\n")

			var url string
			for _, version := range []string{"one", "two"} {
				plane.set(t, version, listenerResource(saying(version)), clusterResource("up", 1))
				if err := p.WaitForVersion(resource.ListenerType, version); err != nil {
					t.Fatal(err)
				}
				if url == "" {
					url = p.URL("in")
				}
				wantBody(t, url, version)
			}

			badRoute := `{match: {safe_regex: {regex: "("}}, direct_response: {status: 200}}`
			plane.set(t, "three", listenerResource(oneRoute(badRoute)), clusterResource("up", 1))
			err := p.WaitForVersion(resource.ListenerType, "three")
			if err == nil {
				t.Fatal("a bad version counts as serving")
			}
			wantContains(t, err.Error(), "routes[0].match.safe_regex")
			wantBody(t, url, "two")
			p.WaitForStat("http.in.downstream_rq_2xx", 3)
			if got := p.Stat("listener_manager.lds.update_rejected"); got == 0 {
				t.Error("the rejection was not counted")
			}
		})
	}
}

func TestFailuresSayWhy(t *testing.T) {
	silent, routeless := startControlPlane(t), startControlPlane(t)
	routeless.set(t, "1", clusterResource("up", 1),
		listenerResource("rds: {route_config_name: absent-routes, config_source: {ads: {}, initial_fetch_timeout: 0s}}"))
	impatient := func(t testing.TB, yaml string) *proxytest.Proxy {
		p := proxytest.Start(t, yaml)
		p.Timeout = 10 * time.Millisecond
		return p
	}
	for _, tt := range []struct {
		name string
		test func(testing.TB)
		want []string
	}{
		{"not YAML", func(t testing.TB) { proxytest.Start(t, "{") }, []string{"the bootstrap cannot be read"}},
		{"bad bootstrap", func(t testing.TB) { proxytest.Start(t, "static_resource: {}") }, []string{"the bootstrap is refused", "static_resource"}},
		{"not ready", func(t testing.TB) { impatient(t, silent.bootstrap("GRPC")).WaitReady() }, []string{"after 10ms", "not ready", "waiting for:", "cluster"}},
		{"no listener", func(t testing.TB) { impatient(t, static(saying("hello"))).Addr("out") }, []string{`no listener "out"`}},
		{"no statistic", func(t testing.TB) { impatient(t, static(saying("hello"))).Stat("htp.in") }, []string{`no statistic "htp.in"`}},
		{"statistic never comes", func(t testing.TB) { impatient(t, static(saying("hello"))).WaitForStat("htp.in", 0) }, []string{`no statistic "htp.in"`}},
		{
			"statistic stays", func(t testing.TB) {
				impatient(t, static(saying("hello"))).WaitForStat("http.in.downstream_rq_total", 1)
			},
			[]string{"http.in.downstream_rq_total is 0, not 1"},
		},
		{
			"version stays warming", func(t testing.TB) {
				p := proxytest.Start(t, routeless.bootstrap("GRPC"))
				p.WaitForStat("listener_manager.lds.update_success", 1)
				p.Timeout = 10 * time.Millisecond
				_ = p.WaitForVersion(resource.ListenerType, "1")
			},
			[]string{`version "1"`, "absent-routes"},
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			message := string(failureOf(tt.test))
			t.Log(message)
			wantContains(t, message, tt.want...)
		})
	}
}

func TestLogsGoToTheTest(t *testing.T) {
	const accessLog = `access_log: [{name: log, typed_config: {
  "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog}}], `
	test := newExampleTest()
	p := proxytest.Start(test, static(accessLog+saying("hello")))
	wantBody(t, p.URL("in")+"/logged", "hello")
	p.WaitForStat("http.in.downstream_rq_active", 0)
	test.end()
	wantContains(t, test.log.String(), "admin address: ", `"GET /logged HTTP/1.1" 200`)
}

func TestOptionsReachTheProxy(t *testing.T) {
	route := oneRoute(`{match: {prefix: /}, direct_response: {status: 200, body: {environment_variable: GREETING}}}`)
	p := proxytest.Start(t, static(route), proxy.WithEnvironment(func(name string) (string, bool) { return "hello", name == "GREETING" }))
	wantBody(t, p.URL("in"), "hello")
}

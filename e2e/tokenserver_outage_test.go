package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTokenServerAnswersWhileNobodyReadsItsOutput(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t, "billing", "1")
	d.configure(billingAndPayroll, billingForMe)
	unread, pipe, err := os.Pipe()
	wantEqual(t, "making a pipe", err, nil)
	t.Cleanup(func() { _, _ = unread.Close(), pipe.Close() })
	d.cmd, d.audit, d.log = sendling(t, "sds", "-c", filepath.Join(d.folder, "sds.yaml")), new(output), new(output)
	d.cmd.Stdout, d.cmd.Stderr = pipe, pipe
	wantEqual(t, "starting", d.cmd.Start(), nil)
	eventually(t, "the socket is there", func() bool { _, err := os.Stat(d.socket()); return err == nil })
	c, names := d.dial(nil), []string{"billing"}
	eventually(t, "it serves", func() bool { return c.fetch("billing") == "billing=1" })
	for i := range 999 {
		names = append(names, fmt.Sprint(i, strings.Repeat("x", 500)))
	}
	wantEqual(t, "a fetch whose audit lines fill the pipe", c.fetch(names...), "billing=1")
	s := c.watch("", "billing")
	s.want("billing=1")
	for range 2 {
		d.configure(billingAndPayroll)
		s.want("billing=")
		d.configure(billingAndPayroll, billingForMe)
		s.want("billing=1")
	}
	d.stop()
}

func TestTokenServerWithdrawsWithoutWaitingForAnEarlierEdit(t *testing.T) {
	t.Parallel()
	d := newTokenDaemon(t, "billing", "1").start(billingAndPayroll, billingForMe)
	s := d.dial(nil).watch("", "billing")
	s.want("billing=1")
	d.configure("secrets: {billing: {file: misspelt}}", billingForMe)
	d.log.waitLine(t, "source failed", "misspelt")
	d.configure(billingAndPayroll)
	s.want("billing=")
	wantContains(t, "the metrics", d.admin("/metrics").body, "envoy_token_server_reload_failures 0")
}

func TestTokenServerAnswersAnHTTPRequestThatWaitsThroughAReload(t *testing.T) {
	t.Parallel()
	key, released := newCallerKey(t, "k"), make(chan struct{})
	issuer := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-released:
			_, _ = fmt.Fprint(w, "1")
		case <-r.Context().Done():
		}
	})
	config := []string{
		"http: [{listen: '127.0.0.1:0'}]", "jwt_providers: {vm: {keys: {file: keys}, audiences: [sds]}}",
		"secrets: {billing: {url: {url: 'http://" + issuer.address() + "'}}}", "grants: [{to: {jwt: {provider: vm, subject: '**'}}, secrets: [billing]}]",
	}
	d := newTokenDaemon(t, "keys", key.set(t)).start(config...)
	d.waitMetric(`envoy_source_valid{sendling_source="jwt_providers.vm.keys"} 1`)
	c, bearer, replied := newClient(t, d.port("http"), h1, nil), "Bearer "+key.sign(t, "", nil), make(chan reply, 1)
	go func() {
		defer close(replied)
		replied <- c.get("/v1/raw/billing", "Metadata", "true", "Authorization", bearer)
	}()
	d.waitMetric("envoy_token_server_streams_active 1")
	d.configure(append(config, "max_streams: 100")...)
	d.waitMetric("envoy_token_server_reloads 1")
	close(released)
	(<-replied).want(t, http.StatusOK, "1")
}

func TestProxyLearnsOverADSWhatItLostWhileAnotherNameIsRefused(t *testing.T) {
	t.Parallel()
	d, up := newTokenDaemon(t, "billing", newSecret()).start(billingAndPayroll, billingForMe), startUpstream(t, nil)
	injecting := func(cluster cluster, secret string) cluster {
		cluster.endpoints = []string{up.address()}
		cluster.filters = []string{injector("{name: " + secret + ", sds_config: {ads: {}, initial_fetch_timeout: 0.1s}}")}
		return cluster
	}
	c := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters:  []cluster{injecting(cluster{}, "billing"), injecting(cluster{name: "other"}, "payroll"), d.cluster()},
		fields:    "dynamic_resources: {ads_config: {api_type: GRPC, grpc_services: [{envoy_grpc: {cluster_name: sds}}]}}",
	}.String()).client(h1)
	eventually(t, "the proxy has the token", func() bool { return c.get("/").status == http.StatusOK })
	d.stop()
	d.start(billingAndPayroll)
	eventually(t, "the proxy has no token", func() bool { return c.get("/").status == http.StatusUnauthorized })
}

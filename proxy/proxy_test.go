package proxy_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/proxy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const greeter = `
admin: {address: {socket_address: {address: 127.0.0.1, port_value: 0}}}
static_resources:
  listeners:
  - &listener
    name: in
    address: {socket_address: {address: 127.0.0.1, port_value: 0}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes: [{match: {prefix: /}, direct_response: {status: 200, body: {inline_string: hello}}}]
          http_filters:
          - name: router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
`

func Example() {
	bootstrap, err := config.Read(config.Source{YAML: greeter})
	if err != nil {
		panic(err)
	}
	p, err := proxy.Start(context.Background(), bootstrap)
	if err != nil {
		panic(err)
	}
	defer p.Close()
	<-p.Ready()

	resp, err := http.Get("http://" + p.ListenerAddr("in").String())
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(string(body))
	// Output: hello
}

func read(t *testing.T, yaml string) *config.Bootstrap {
	t.Helper()
	bootstrap, err := config.Read(config.Source{YAML: yaml})
	if err != nil {
		t.Fatal(err)
	}
	return bootstrap
}

func TestEndingTheContextClosesTheProxy(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	p, err := proxy.Start(ctx, read(t, greeter))
	if err != nil {
		t.Fatal(err)
	}
	<-p.Ready()
	conn, err := net.Dial("tcp", p.ListenerAddr("in").String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	cancel()
	if n, err := conn.Read(make([]byte, 1)); err == nil {
		t.Errorf("read %d bytes, want the connection closed", n)
	}
	p.Close()
}

func TestValidateRefuses(t *testing.T) {
	const socketByState = `  clusters:
  - name: a
    transport_socket_matcher:
      matcher_tree:
        input: {name: i, typed_config: {"@type": type.googleapis.com/envoy.extensions.matching.common_inputs.transport_socket.v3.FilterStateInput, key: k}}
`
	const credentials = `{name: c, typed_config: {"@type": type.googleapis.com/sendling.bootstrap.v1.Credentials, key_staleness_limit: 0s}}`
	replace := func(old, replacement string) string { return strings.Replace(greeter, old, replacement, 1) }
	for want, yaml := range map[string]string{
		"another listener has this name":       greeter + "  - *listener",
		"has the address 127.0.0.1:1":          strings.ReplaceAll(greeter, "port_value: 0", "port_value: 1") + "  - {<<: *listener, name: other}",
		"another cluster has this name":        greeter + "  clusters: [{name: a}, {name: a}]",
		"v3.FilterStateInput is not supported": greeter + socketByState,
		"is not an IP address":                 replace("127.0.0.1", "localhost"),
		"stale as soon as":                     greeter + "bootstrap_extensions: [" + credentials + "]",
		"ads_config":                           greeter + "dynamic_resources: {lds_config: {ads: {}}}",
		"cannot end the chain":                 replace("filters.http.router.v3.Router", "filters.http.jwt_authn.v3.JwtAuthentication"),
		"is not supported as an HTTP filter":   replace("filters.http.router.v3.Router", "filters.http.upstream_codec.v3.UpstreamCodec"),
		"chosen by its type":                   greeter + "          - name: envoy.filters.http.cors",
	} {
		if err := proxy.Validate(read(t, yaml)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want one with %q", err, want)
		}
	}
}

func TestNilOptionsStandForTheDefaults(t *testing.T) {
	const rest = `          access_log: [{name: out, typed_config: {"@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog}}]
  secrets: [{name: token, generic_secret: {secret: {environment_variable: TOKEN}}}]
`
	err := proxy.Validate(read(t, greeter+rest), proxy.WithLogger(nil), proxy.WithOutput(nil, nil), proxy.WithEnvironment(nil))
	if err == nil || !strings.Contains(err.Error(), "TOKEN") {
		t.Errorf("error = %v, want one about the variable", err)
	}
}

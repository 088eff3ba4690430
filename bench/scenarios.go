package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/sendling/sendling/bench/internal/load"
)

// scenario measures one or more rows of the table.
type scenario struct {
	name string
	run  func(context.Context, *rig) error
}

func scenarios() []scenario {
	h1 := traffic{arrange: proxied(parameters{}, haproxy, nginx, caddy, traefik), dial: load.HTTP1, connections: 64}
	h2 := traffic{arrange: proxied(parameters{ALPN: "h2"}, haproxy, nginx, caddy, traefik), dial: load.HTTP2(16), connections: 8}
	small := func(arrange arrangement) traffic { return traffic{arrange: arrange, dial: load.HTTP1, connections: 64} }
	large := func(arrange arrangement) traffic {
		return traffic{arrange: arrange, dial: load.HTTP1, connections: 4, bulk: true}
	}
	return []scenario{
		h1.cpu("h1"),
		h2.cpu("h2"),
		h1.with(proxied(parameters{}, haproxy, nginx)).latency("h1-p99"),
		h2.with(proxied(parameters{ALPN: "h2"}, haproxy, nginx)).latency("h2-p99"),
		h2.with(authenticated(1)).cpu("jwt"),
		h2.with(authenticated(manyTokens)).cpu("jwt-new"),
		traffic{arrange: proxied(parameters{ALPN: "h2", HTTP2Upstream: true}, haproxy), dial: load.GRPC(16), connections: 8}.cpu("grpc"),
		small(tunnelled(parameters{}, haproxy)).cpu("tunnel"),
		large(tunnelled(parameters{}, haproxy)).cpu("bulk"),
		large(relayed(parameters{}, haproxy)).cpu("tcp"),
		small(intercepted).cpu("egress"),
		large(intercepted).cpu("egress-bulk"),
		{"start", measureStart},
		{"proxytest", measureProxytest},
		crowd{proxied(parameters{Crowded: true}, haproxy), load.HTTP1, 1}.memory("idle-h1"),
		crowd{relayed(parameters{Crowded: true}, haproxy), load.HTTP1, 2}.memory("idle-tcp"),
		crowd{proxied(parameters{Crowded: true, ALPN: "http/1.1"}, haproxy), load.HTTP1, 1}.memory("idle-tls"),
		crowd{proxied(parameters{Crowded: true, ALPN: "h2"}, haproxy), load.HTTP2(1), 1}.memory("idle-h2"),
		crowd{tunnelled(parameters{Crowded: true}), load.HTTP1, 1}.memory("idle-hbone"),
		{"apply", measureApply},
		small(routed).cpu("routes"),
		endpointUpdate("endpoint", true),
		endpointUpdate("endpoint-sotw", false),
		{"tenfold", measureTenfold},
		{"paused", reportPaused},
	}
}

func scenarioNames() string {
	var names []string
	for _, s := range scenarios() {
		names = append(names, s.name)
	}
	return strings.Join(names, ", ")
}

func chooseScenarios(list string) (chosen []scenario, err error) {
	all := scenarios()
	switch list {
	case "all":
		return all, nil
	case "none":
		return nil, nil
	}
	for name := range strings.SplitSeq(list, ",") {
		i := slices.IndexFunc(all, func(s scenario) bool { return s.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no scenario %q; choose from %s", name, scenarioNames())
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

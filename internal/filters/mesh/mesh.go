// Package mesh registers the sendling.mesh.v1 extensions, which do ztunnel's work for one workload.
package mesh

import (
	meshv1 "github.com/sendling/sendling/api/mesh/v1"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/mesh/traffic"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers the bootstrap extension, which the filters need.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&meshv1.Mesh{}, "workload", "network", "cluster_domain", "config_source", "contents", "on_demand",
				"certificate", "ca_bundle", "crl", "packet_mark", "original_source", "pool", "tcp_keepalive",
				"disable_response_baggage", "disable_localhost_app_tunnel", "own_ports", "hbone_port", "dns", "outside_peers").
				Only("original_source", "OFF", "TRY", "ON"),
			support.Honour(&meshv1.Workload{}, "namespace", "name", "service_account", "node", "addresses"),
			support.Honour(&meshv1.Dns{}, "addresses", "resolvers", "resolv_conf", "disable_ipv6"),
			support.Honour(&meshv1.OutsidePeer{}, "cidrs", "hosts", "ports", "peer_address", "peer_identities", "sni",
				"certificate", "ca_bundle", "bearer_token"),
		},
		Bootstrap: extension.NewFactory(func(ctx extension.Context, cfg *meshv1.Mesh) extension.Facility { return traffic.Compile(ctx, cfg) }),
	}
}

// InboundHBONE registers the HTTP filter that ends the mesh's tunnels.
func InboundHBONE() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&meshv1.InboundHbone{})}, Terminal: true,
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, _ *meshv1.InboundHbone) message.Filter {
			return traffic.InboundHBONE{Mesh: find(ctx)}
		}),
	}
}

// HTTPConnect registers the HTTP filter for the workload's CONNECT requests.
func HTTPConnect() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&meshv1.HttpConnect{})}, Terminal: true,
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, _ *meshv1.HttpConnect) message.Filter {
			return traffic.HTTPConnect{Mesh: find(ctx)}
		}),
	}
}

// Outbound registers the network filter for the workload's redirected connections.
func Outbound() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&meshv1.Outbound{})}, Terminal: true,
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, _ *meshv1.Outbound) message.NetworkFilter {
			mesh := find(ctx)
			if mesh != nil {
				mesh.WarnOfUncoveredHosts(ctx.Scope)
			}
			return traffic.Outbound{Mesh: mesh}
		}),
	}
}

// InboundPlaintext registers the network filter for redirected connections to the workload.
func InboundPlaintext() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&meshv1.InboundPlaintext{})}, Terminal: true,
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, _ *meshv1.InboundPlaintext) message.NetworkFilter {
			return traffic.InboundPlaintext{Mesh: find(ctx)}
		}),
	}
}

// SOCKS5 registers the network filter for the workload's SOCKS5 connections.
func SOCKS5() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&meshv1.Socks5{})}, Terminal: true,
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, _ *meshv1.Socks5) message.NetworkFilter {
			return traffic.SOCKS5{Mesh: find(ctx)}
		}),
	}
}

func find(ctx extension.Context) *traffic.Mesh {
	mesh, ok := extension.Find[*traffic.Mesh](ctx.Services)
	if !ok {
		ctx.Fail("this filter needs a mesh, and the bootstrap joins none", "add sendling.mesh.v1.Mesh to bootstrap_extensions")
	}
	return mesh
}

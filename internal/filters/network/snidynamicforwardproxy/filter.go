// Package snidynamicforwardproxy is the network filter that goes before a tcp_proxy to a dynamic
// forward proxy cluster. It supplies the port, and the cluster resolves the server name.
package snidynamicforwardproxy

import (
	"strconv"

	sniv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/sni_dynamic_forward_proxy/v3"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.filters.network.sni_dynamic_forward_proxy.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&sniv3.FilterConfig{}, "dns_cache_config", "port_value").
				Refused("remove it, and refuse addresses with the cache's resolved_address_filter", "save_upstream_address"),
		},
		NetworkFilter: extension.NewFactory(newFilter),
	}
}

type filter struct {
	// port is empty to leave it to the cluster.
	port   string
	demand dns.Demand
}

func newFilter(ctx extension.Context, cfg *sniv3.FilterConfig) message.NetworkFilter {
	// Holding the cache is what makes a cluster that disagrees with it an error.
	ctx.Clusters.DNSCache(ctx.Scope.Field("dns_cache_config"), cfg.GetDnsCacheConfig())
	f := &filter{demand: dns.NewDemand(cfg.GetDnsCacheConfig().GetResolvedAddressFilter())}
	if port := cfg.GetPortValue(); port != 0 {
		f.port = strconv.FormatUint(uint64(port), 10)
	}
	return f
}

// Serve keeps a port that an earlier filter chose.
func (f *filter) Serve(conn *message.Conn, next message.ConnHandler) {
	_, named := conn.State.Lookup(message.DynamicHostKey)
	chosen, _ := conn.State.Lookup(message.DynamicPortKey)
	port, err := strconv.ParseUint(chosen, 10, 16)
	if (named || conn.ServerName != "") && f.port != "" && (err != nil || port == 0) {
		conn.State = conn.State.With(message.StateEntry{Key: message.DynamicPortKey, Value: f.port})
	}
	conn.State = f.demand.AddTo(conn.State)
	next.Serve(conn)
}

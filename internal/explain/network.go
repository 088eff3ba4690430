package explain

import (
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	statev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/set_filter_state/v3"
	snidfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/sni_dynamic_forward_proxy/v3"
	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// passed is the next handler of a network filter.
type passed bool

func (p *passed) Serve(*message.Conn) { *p = true }

func (r *rehearsal) runNetworkFilters(chain *listenerv3.FilterChain, at compile.Path, conn *message.Conn, a arrival) {
	for i, filter := range chain.GetFilters() {
		switch cfg := unpack(filter.GetTypedConfig()).(type) {
		case *hcmv3.HttpConnectionManager:
			if a.secure && conn.TLS == nil {
				r.refuse(0, "the filter chain has no TLS", "Use http://.")
				return
			}
			r.runManager(cfg, at.Index(i).Field("typed_config"), conn, a)
		case *tcpproxyv3.TcpProxy:
			r.relay(cfg, at.Index(i), conn)
		case *rbacv3.RBAC, *statev3.Config:
			var next passed
			r.Registry.CompileNetworkFilter(r.ctx, compile.Pack(dry(r, cfg))).Serve(conn, &next)
			if _, isRBAC := cfg.(*rbacv3.RBAC); !next {
				r.note("RBAC", at.Index(i), "denies the connection")
				r.refuse(0, "an RBAC policy closes the connection", "Change the filter's policies.")
				return
			} else if isRBAC {
				r.note("RBAC", at.Index(i), "allows the connection")
			}
		case *snidfpv3.FilterConfig:
			r.doubt("the address that the server name resolves to in filter %q", filter.GetName())
		default:
			r.doubtFilter(filter.GetName(), filter.GetConfigDiscovery() != nil)
		}
	}
}

func (r *rehearsal) doubtFilter(name string, discovered bool) {
	if discovered {
		r.doubt("xDS: ECDS configures filter %q", name)
	} else {
		r.doubt("filter %q, which acts on what only a running proxy knows", name)
	}
}

func (r *rehearsal) relay(cfg *tcpproxyv3.TcpProxy, at compile.Path, conn *message.Conn) {
	r.note("TCP proxy", at, "passes the bytes on unread, so no credential is added")
	req := &message.Request{Authority: conn.ServerName, Info: &message.Info{State: conn.State}}
	if cfg.GetWeightedClusters() == nil {
		r.describeCluster(cfg.GetCluster(), req, false)
	}
	for _, weighted := range cfg.GetWeightedClusters().GetClusters() {
		r.describeCluster(weighted.GetName(), req, false)
	}
}

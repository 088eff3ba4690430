package explain

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	dynamicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dynamic_forward_proxy/v3"
	dnscachev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"
	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cluster/dns"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const httpOptionsKey = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"

var errNotDialled = errors.New("a rehearsal dials nothing")

// dryClusters are the bootstrap's clusters, without their endpoints.
type dryClusters struct {
	*rehearsal
	routerFilters filterList
}

// Get takes any name on trust if CDS may send it.
func (d dryClusters) Get(name string) (extension.Cluster, bool) {
	c := d.cluster(name)
	c.routerFilters = d.routerFilters
	return c, c.cfg != nil || d.Bootstrap.GetDynamicResources().GetCdsConfig() != nil
}

func (dryClusters) Require(compile.Scope, string) {}
func (dryClusters) Expect(compile.Scope, string)  {}

func (dryClusters) Handler(string) message.Handler {
	return message.HandlerFunc(func(*message.Request) (*message.Response, error) { return nil, errNotDialled })
}

func (d dryClusters) DNSCache(_ compile.Scope, cfg *dnscachev3.DnsCacheConfig) extension.DNSCache {
	return dryCache{d.rehearsal, cfg}
}

// dryCache judges a literal address, and resolves no name.
type dryCache struct {
	*rehearsal
	cfg *dnscachev3.DnsCacheConfig
}

func (c dryCache) For(cluster string) (extension.DestinationCheck, bool) {
	return c, c.cluster(cluster).dnsCache() != nil
}

func (c dryCache) Check(req *message.Request, state message.State) error {
	host := dynamicHost(req, state)
	if address, err := netip.ParseAddr(host); err == nil && dns.Refuses(c.ctx.Scope, c.cfg.GetResolvedAddressFilter(), address) {
		return &message.DestinationError{Fault: message.AddressRefused, Host: host, Address: address}
	}
	return nil
}

func dynamicHost(req *message.Request, state message.State) string {
	host, _ := state.Lookup(message.DynamicHostKey)
	return cmp.Or(host, hostOf(req.Authority))
}

func hostOf(authority string) string {
	if host, _, err := net.SplitHostPort(authority); err == nil {
		return host
	}
	return strings.Trim(authority, "[]")
}

// dryCluster answers in its endpoints' place.
type dryCluster struct {
	r    *rehearsal
	name string
	// cfg is nil if the bootstrap has no such cluster.
	cfg           *clusterv3.Cluster
	at            compile.Path
	routerFilters filterList
	// dialled is true if it was asked for a connection, and so saw no request.
	dialled bool
}

func (r *rehearsal) cluster(name string) *dryCluster {
	for i, cfg := range r.Bootstrap.GetStaticResources().GetClusters() {
		if cfg.GetName() == name {
			return &dryCluster{r: r, name: name, cfg: cfg, at: compile.Path("static_resources.clusters").Index(i)}
		}
	}
	return &dryCluster{r: r, name: name}
}

// dnsCache returns nil unless the cluster is a dynamic forward proxy.
func (c *dryCluster) dnsCache() *dnscachev3.DnsCacheConfig {
	cfg, _ := unpack(c.cfg.GetClusterType().GetTypedConfig()).(*dynamicv3.ClusterConfig)
	if cfg.GetSubClustersConfig() != nil {
		return new(dnscachev3.DnsCacheConfig)
	}
	return cfg.GetDnsCacheConfig()
}

func (c *dryCluster) httpOptions() *httpv3.HttpProtocolOptions {
	options, _ := unpack(c.cfg.GetTypedExtensionProtocolOptions()[httpOptionsKey]).(*httpv3.HttpProtocolOptions)
	return options
}

// upstreamFilters are the cluster's own, which take the place of the router's.
func (c *dryCluster) upstreamFilters(ofRouter filterList) filterList {
	if own := c.httpOptions().GetHttpFilters(); len(own) > 0 {
		return filterList{own, c.at.Field("typed_extension_protocol_options").Key(httpOptionsKey).Field("http_filters")}
	}
	return ofRouter
}

func (c *dryCluster) internalListener() string {
	for _, group := range c.cfg.GetLoadAssignment().GetEndpoints() {
		for _, endpoint := range group.GetLbEndpoints() {
			if name := endpoint.GetEndpoint().GetAddress().GetEnvoyInternalAddress().GetServerListenerName(); name != "" {
				return name
			}
		}
	}
	return ""
}

func (c *dryCluster) Send(req *message.Request, _ extension.SendOptions) (*message.Response, error) {
	if err := (dryCache{c.r, c.dnsCache()}).Check(req, req.Info.State); err != nil {
		return nil, err
	}
	var chain []message.NamedFilter
	for _, filter := range c.upstreamFilters(c.routerFilters).filters {
		if cfg, ok := unpack(filter.GetTypedConfig()).(*injectorv3.CredentialInjector); ok {
			injector := c.r.Registry.CompileUpstreamFilter(c.r.ctx, compile.Pack(dry(c.r, cfg)))
			chain = append(chain, message.NamedFilter{Name: filter.GetName(), Filter: injector, Disabled: filter.GetDisabled()})
		}
	}
	endpoint := filterFunc(func(*message.Request, message.Handler) (*message.Response, error) {
		c.r.reached = c
		return message.NewResponse(204), nil
	})
	return message.Chain(append(chain, message.NamedFilter{Filter: endpoint})).RoundTrip(req)
}

func (c *dryCluster) DialFor(req *message.Request, _ extension.Selection) (net.Conn, error) {
	if err := (dryCache{c.r, c.dnsCache()}).Check(req, req.Info.State); err != nil {
		return nil, err
	}
	c.r.reached, c.dialled = c, true
	return nil, errNotDialled
}

func (*dryCluster) Dial(context.Context, *message.Info, extension.Selection) (net.Conn, error) {
	return nil, errNotDialled
}

func (*dryCluster) PickDatagramHost(context.Context, *message.Info, extension.Selection) (extension.DatagramHost, error) {
	return nil, errNotDialled
}

func (c *dryCluster) Metadata() map[string]*structpb.Struct {
	return c.cfg.GetMetadata().GetFilterMetadata()
}

func (*dryCluster) Stats() stats.Scope { return new(stats.Store).Root() }

func (*dryCluster) Census() extension.Census { return extension.Census{Total: 1, Healthy: 1} }

func (c *dryCluster) Name() string                        { return c.name }
func (*dryCluster) ReserveRetry(bool) (_ func(), ok bool) { return nil, false }
func (*dryCluster) Count(extension.RouterEvent)           {}
func (*dryCluster) CountFailure(int)                      {}

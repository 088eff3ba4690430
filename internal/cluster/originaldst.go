package cluster

import (
	"cmp"
	"net"
	"net/netip"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	originaldstv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/original_dst/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	originalDstState  = "envoy.network.transport_socket.original_dst_address"
	originalDstHeader = "x-envoy-original-dst-host"

	defaultCleanupInterval = 5 * time.Second
	// maxDestinations bounds what clients can make an ORIGINAL_DST cluster remember.
	maxDestinations = 16384
)

// originalDst sends each connection or request where its client meant it to go.
type originalDst struct {
	*hostTable[netip.AddrPort]
	// Each of these is empty if it is not configured.
	metadataKey *metadatav3.MetadataKey
	header      string
	port        *wrapperspb.UInt32Value

	invalid *stats.Counter
}

func isOriginalDst(cfg *clusterv3.Cluster) bool {
	return cfg.GetType() == clusterv3.Cluster_ORIGINAL_DST || cfg.GetClusterType().GetTypedConfig().MessageIs((*originaldstv3.OriginalDstCluster)(nil))
}

// originalDstConfig is what original_dst_lb_config and the cluster type's own message have in common.
type originalDstConfig interface {
	GetUseHttpHeader() bool
	GetHttpHeaderName() string
	GetUpstreamPortOverride() *wrapperspb.UInt32Value
	GetMetadataKey() *metadatav3.MetadataKey
}

// checkOriginalDstFields reports the settings that go with type ORIGINAL_DST, where they are apart from it.
func checkOriginalDstFields(s compile.Scope, cfg *clusterv3.Cluster) {
	original := isOriginalDst(cfg)
	if !original && cfg.GetOriginalDstLbConfig() != nil {
		s.Field("original_dst_lb_config").Fail("it applies only to an ORIGINAL_DST cluster", "set type: ORIGINAL_DST, or remove it")
	}
	if !original && cfg.GetCleanupInterval() != nil {
		s.Field("cleanup_interval").Warn("it applies only to an ORIGINAL_DST cluster")
	}
}

func (c *Cluster) compileOriginalDst(s compile.Scope, cfg *clusterv3.Cluster) {
	c.refuseListing(s, cfg, "an ORIGINAL_DST cluster")

	at, lb := s.Field("original_dst_lb_config"), originalDstConfig(cfg.GetOriginalDstLbConfig())
	if cfg.GetClusterType() != nil {
		if cfg.GetOriginalDstLbConfig() != nil {
			at.Fail("it does not apply beside cluster_type", "move its fields to that one's typed_config")
		}
		typed := new(originaldstv3.OriginalDstCluster)
		at, lb = s.Field("cluster_type").Field("typed_config"), typed
		compile.Unpack(at, cfg.GetClusterType().GetTypedConfig(), typed)
	}
	o := &originalDst{
		metadataKey: lb.GetMetadataKey(),
		port:        lb.GetUpstreamPortOverride(),
		invalid:     c.stats.scope.Counter("original_dst_host_invalid"),
	}
	switch name := lb.GetHttpHeaderName(); {
	case lb.GetUseHttpHeader() && name == ":authority":
		o.header = ":authority" // This is where a CONNECT names its destination.
	case lb.GetUseHttpHeader():
		o.header = compile.HeaderName(at.Field("http_header_name"), cmp.Or(name, originalDstHeader))
	case name != "":
		at.Field("http_header_name").Warn("it applies only with use_http_header")
	}
	interval := compile.Duration(cfg.GetCleanupInterval(), defaultCleanupInterval)
	o.hostTable = newHostTable(s, c, maxDestinations, interval, func(address netip.AddrPort) *endpoint {
		e := c.newEndpoint(endpointKey{address: address.String()}, new(target), []net.Addr{net.TCPAddrFromAddrPort(address)})
		e.weight = 1
		return e
	})
	c.onDemand = o
	c.members.assign(emptyAssignment())
}

func (o *originalDst) pick(_ lifetime, info *message.Info, req *message.Request, _ extension.Selection) (*endpoint, []string, error) {
	address := o.destination(info, req)
	if !address.IsValid() {
		o.cluster.stats.noneHealthy.Inc()
		o.cluster.connector.log.Debug("there is no original destination: the connection was not redirected, and nothing else names one")
		return nil, nil, message.ErrNoHealthyUpstream
	}
	if o.port != nil {
		address = netip.AddrPortFrom(address.Addr(), uint16(o.port.GetValue()))
	}
	e, err := o.get(address)
	return e, nil, err
}

// destination tries Envoy's sources in Envoy's order. The address that a client connected to
// counts only if it was restored, since otherwise it is our own.
func (o *originalDst) destination(info *message.Info, req *message.Request) netip.AddrPort {
	if address := o.parse(stateOf(info).Lookup(originalDstState)); address.IsValid() {
		return address
	}
	if address := o.parse(o.fromMetadata(info)); address.IsValid() {
		return address
	}
	if address := o.parse(o.fromHeader(req)); address.IsValid() {
		return address
	}
	if info.Conn == nil {
		return netip.AddrPort{}
	}
	return socket.AddrPort(info.Conn.Local)
}

// parse returns the invalid address if nothing was found, or nothing of use.
func (o *originalDst) parse(text string, found bool) netip.AddrPort {
	if !found {
		return netip.AddrPort{}
	}
	address, err := netip.ParseAddrPort(text)
	if err != nil || address.Addr().Zone() != "" {
		o.invalid.Inc()
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(address.Addr().Unmap(), address.Port())
}

func (o *originalDst) fromHeader(req *message.Request) (string, bool) {
	if o.header == "" || req == nil {
		return "", false
	}
	if o.header == ":authority" {
		return req.Authority, true
	}
	return req.Header.Lookup(o.header)
}

func (o *originalDst) fromMetadata(info *message.Info) (text string, found bool) {
	if o.metadataKey == nil {
		return "", false
	}
	if text, found = textAt(info.Metadata, o.metadataKey); !found && info.Conn != nil {
		return textAt(info.Conn.Metadata, o.metadataKey)
	}
	return text, found
}

// textAt takes the first of a list.
func textAt(m metadata, key *metadatav3.MetadataKey) (string, bool) {
	value := lookup.Metadata(m, key)
	if list := value.GetListValue().GetValues(); len(list) > 0 {
		value = list[0]
	}
	_, found := value.GetKind().(*structpb.Value_StringValue)
	return value.GetStringValue(), found
}

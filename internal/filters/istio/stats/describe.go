package stats

import (
	"cmp"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// The values of the reporter label.
const (
	asSource      = "source"
	asDestination = "destination"
	asWaypoint    = "waypoint"
)

// The filter state in which an HBONE listener leaves the identities of its tunnel.
const (
	peerPrincipalKey  = "io.istio.peer_principal"
	localPrincipalKey = "io.istio.local_principal"
)

// describer works out who is talking to whom.
type describer struct {
	reporter     string
	hostFallback bool
	local        peer.Peer
	clusters     extension.Clusters
	principals   *principalCache
}

func newDescriber(ctx extension.Context, cfg *statspb.PluginConfig) describer {
	d := describer{
		reporter: asSource, hostFallback: !cfg.GetDisableHostHeaderFallback(),
		local: peer.Local(ctx.Node), clusters: ctx.Clusters, principals: &registryOf(ctx).principals,
	}
	// Istio reads only these two labels of the proxy's own, though more of a peer's.
	own := ctx.Node.GetMetadata().GetFields()["LABELS"].GetStructValue().GetFields()
	d.local.App, d.local.Version = own["app"].GetStringValue(), own["version"].GetStringValue()
	if cfg.GetReporter() == statspb.Reporter_SERVER_GATEWAY {
		d.reporter = asWaypoint
	} else if ctx.Inbound {
		d.reporter = asDestination
	}
	return d
}

// describe fills in every label but those of the protocol and the outcome. req is nil for a connection.
func (d *describer) describe(l *labels, info *message.Info, req *message.Request) {
	l.text[reporter], l.text[securityPolicy] = d.reporter, unknown
	to := d.addressed(info, req)
	if d.reporter == asSource {
		d.describeAsClient(l, info, to)
		return
	}
	theirs, ours := d.principals.downstream(info)
	if l.text[securityPolicy] = "none"; theirs != "" && ours != "" {
		l.text[securityPolicy] = "mutual_tls"
	}
	client := peer.Downstream(info.State).Peer()
	client.Identity, client.Namespace = theirs, cmp.Or(namespaceOf(theirs), client.Namespace)
	l.setRemote(source, &client, "latest")
	if d.reporter == asDestination {
		l.setLocal(destination, &d.local, ours)
		l.setService(cmp.Or(to.host, d.local.Service), cmp.Or(to.name, d.local.Service), d.local.Namespace)
		return
	}
	server := upstreamOf(info)
	l.setRemote(destination, &server, unknown)
	l.setService(cmp.Or(to.host, unknown), cmp.Or(to.name, unknown), cmp.Or(to.namespace, unknown))
}

func (d *describer) describeAsClient(l *labels, info *message.Info, to addressedService) {
	theirs, ours := d.principals.upstream(&info.Upstream)
	l.setLocal(source, &d.local, ours)
	server := upstreamOf(info)
	server.Identity = cmp.Or(theirs, server.Identity)
	server.Namespace = cmp.Or(namespaceOf(server.Identity), server.Namespace)
	l.setRemote(destination, &server, "latest")
	l.setService(cmp.Or(to.host, unknown), cmp.Or(to.name, unknown), cmp.Or(to.namespace, server.Namespace, unknown))
}

func upstreamOf(info *message.Info) peer.Peer {
	if text := peer.Upstream(info); text != "" {
		return text.Peer()
	}
	described, _ := peer.FromEndpoint(info.Upstream.HostMetadata)
	return described
}

// namespaceOf reads spiffe://DOMAIN/ns/NAMESPACE/sa/ACCOUNT.
func namespaceOf(principal string) string {
	_, rest, _ := strings.Cut(principal, "/ns/")
	namespace, _, _ := strings.Cut(rest, "/")
	return namespace
}

// setLocal leaves empty what the node does not say, as Istio does.
func (l *labels) setLocal(end label, p *peer.Peer, identity string) {
	t := l.text[end : end+perEndLabels]
	t[workload], t[workloadNamespace], t[principal], t[cluster] = p.Workload, p.Namespace, cmp.Or(identity, unknown), p.Cluster
	t[app], t[version], t[canonicalService], t[canonicalRevision] = p.App, p.Version, p.Service, p.Revision
}

func (l *labels) setRemote(end label, p *peer.Peer, defaultRevision string) {
	l.setLocal(end, p, p.Identity)
	l.text[end+canonicalRevision] = cmp.Or(p.Revision, defaultRevision)
	for i := end; i < end+perEndLabels; i++ {
		if l.text[i] == "" {
			l.text[i] = unknown
		}
	}
}

func (l *labels) setService(host, name, namespace string) {
	l.text[service], l.text[serviceName], l.text[serviceNamespace] = host, name, namespace
}

// addressedService is the service that the client asked for. What is not known is empty.
type addressedService struct{ host, name, namespace string }

func (d *describer) addressed(info *message.Info, req *message.Request) (to addressedService) {
	if req != nil && d.hostFallback {
		to.host, to.name = req.Authority, req.Authority
	}
	if info.Route != nil {
		switch info.Route.Name() {
		case "block_all":
			return addressedService{host: to.host, name: "BlackHoleCluster"}
		case "allow_any":
			return addressedService{host: to.host, name: "PassthroughCluster"}
		}
	}
	name, metadata := d.clusterOf(info, req)
	switch name {
	case "BlackHoleCluster", "PassthroughCluster", "InboundPassthroughCluster", "InboundPassthroughClusterIpv4", "InboundPassthroughClusterIpv6":
		return addressedService{host: to.host, name: name}
	}
	services := metadata["istio"].GetFields()["services"].GetListValue().GetValues()
	if len(services) == 0 {
		return to
	}
	fields := services[0].GetStructValue().GetFields()
	to.host = cmp.Or(fields["host"].GetStringValue(), to.host)
	firstPart, _, _ := strings.Cut(to.host, ".")
	return addressedService{to.host, cmp.Or(fields["name"].GetStringValue(), firstPart), fields["namespace"].GetStringValue()}
}

// clusterOf also knows where a request was going that never reached the router.
func (d *describer) clusterOf(info *message.Info, req *message.Request) (name string, metadata map[string]*structpb.Struct) {
	if entry, routed := info.Route.(*route.Entry); routed && info.Upstream.Cluster == "" {
		if found, ok := d.clusters.Get(entry.ClusterName(req)); ok {
			return found.Name(), found.Metadata()
		}
	}
	return info.Upstream.Cluster, info.Upstream.ClusterMetadata
}

// Package peermetadata is Istio's HTTP peer metadata filter. It names a request's client and
// server for telemetry, and names the proxy's own workload to them.
package peermetadata

import (
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/istiopb/httppeerpb"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/istio/workloads"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&httppeerpb.Config{}, "downstream_discovery", "upstream_discovery",
				"downstream_propagation", "upstream_propagation", "shared_with_upstream", "additional_labels"),
			support.Honour(&httppeerpb.Config_DiscoveryMethod{}, "baggage", "workload_discovery", "istio_headers", "upstream_filter_state"),
			support.Honour(&httppeerpb.Config_PropagationMethod{}, "baggage", "istio_headers"),
			support.Honour(&httppeerpb.Config_Baggage{}),
			support.Honour(&httppeerpb.Config_WorkloadDiscovery{}),
			support.Honour(&httppeerpb.Config_IstioHeaders{}, "skip_external_clusters"),
			support.Honour(&httppeerpb.Config_UpstreamFilterState{}, "peer_metadata_key"),
		},
		HTTPFilter: extension.NewFactory(build),
	}
}

func build(ctx extension.Context, cfg *httppeerpb.Config) message.Filter {
	f := &filter{
		clusters:   ctx.Clusters,
		toClient:   compileIntroduction(ctx, cfg.GetDownstreamPropagation(), cfg.GetAdditionalLabels()),
		toUpstream: compileIntroduction(ctx, cfg.GetUpstreamPropagation(), cfg.GetAdditionalLabels()),
	}
	if cfg.GetSharedWithUpstream() {
		f.sharing = message.SharedOnce
	}
	d := &discovery{headers: headerReader{labels: cfg.GetAdditionalLabels()}, network: ctx.Node.GetMetadata().GetFields()["NETWORK"].GetStringValue()}
	d.workloads, _ = extension.Find[*workloads.Index](ctx.Services)
	for i, method := range cfg.GetDownstreamDiscovery() {
		f.findClient = d.addForClient(f.findClient, ctx.Scope.Field("downstream_discovery").Index(i), method)
		f.answers = f.answers || method.GetIstioHeaders() != nil
	}
	for i, method := range cfg.GetUpstreamDiscovery() {
		f.findUpstream = d.addForUpstream(f.findUpstream, ctx.Scope.Field("upstream_discovery").Index(i), method)
	}
	return f
}

// finder names a peer by the header that came from it, or returns "".
type finder func(info *message.Info, header *message.Header) peer.Text

// finders are tried in turn.
type finders []finder

func (all finders) find(info *message.Info, header *message.Header) peer.Text {
	for _, find := range all {
		if text := find(info, header); text != "" {
			return text
		}
	}
	return ""
}

// discovery is what a filter's finders share.
type discovery struct {
	headers headerReader
	// workloads is nil without the bootstrap extension.
	workloads *workloads.Index
	network   string
}

func (d *discovery) addForClient(all finders, s compile.Scope, method *httppeerpb.Config_DiscoveryMethod) finders {
	switch {
	case method.GetIstioHeaders() != nil:
		return append(all, d.headers.find)
	case method.GetBaggage() != nil:
		return append(all, byBaggage)
	case method.GetWorkloadDiscovery() != nil && d.workloads != nil:
		return append(all, d.byClientAddress)
	case method.GetUpstreamFilterState() != nil:
		s.Warn("upstream_filter_state cannot name a client; move it to upstream_discovery")
	}
	return all
}

func (d *discovery) addForUpstream(all finders, s compile.Scope, method *httppeerpb.Config_DiscoveryMethod) finders {
	switch {
	case method.GetIstioHeaders() != nil:
		return append(all, d.headers.find)
	case method.GetBaggage() != nil:
		s.Warn("baggage names only clients; for an upstream's, use upstream_filter_state and the network peer metadata filters")
	case method.GetWorkloadDiscovery() != nil && d.workloads != nil:
		return append(all, d.byEndpoint)
	case method.GetUpstreamFilterState() != nil:
		key := method.GetUpstreamFilterState().GetPeerMetadataKey()
		return append(all, func(info *message.Info, _ *message.Header) peer.Text {
			text, _ := info.Upstream.State.Load().Lookup(key)
			return peer.Text(text)
		})
	}
	return all
}

func byBaggage(_ *message.Info, header *message.Header) peer.Text {
	p := peer.FromBaggage(header.Get(baggageHeader))
	return p.Text()
}

// byClientAddress knows nobody from another network, whose address means something else in ours.
func (d *discovery) byClientAddress(info *message.Info, header *message.Header) peer.Text {
	if network, stated := header.Lookup("x-forwarded-network"); info.Conn == nil || stated && network != d.network {
		return ""
	}
	return d.workloads.Client(info.Conn.RemoteAddr())
}

func (d *discovery) byEndpoint(info *message.Info, _ *message.Header) peer.Text {
	return d.workloads.Endpoint(info.Upstream.Host, info.Upstream.HostMetadata)
}

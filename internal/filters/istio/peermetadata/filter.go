package peermetadata

import (
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/istiopb/httppeerpb"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

const (
	metadataHeader = "x-envoy-peer-metadata"
	idHeader       = "x-envoy-peer-metadata-id"
	baggageHeader  = "baggage"
)

type filter struct {
	clusters                 extension.Clusters
	findClient, findUpstream finders
	toClient, toUpstream     introduction
	// answers is true if a client's Istio headers are read, and so may be answered with ours.
	answers bool
	sharing message.Sharing
}

// RoundTrip lets neither side see the other's Istio headers, whether or not it reads them.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	info := req.Info
	info.State = f.findClient.find(info, &req.Header).Record(info.State, peer.DownstreamKey, f.sharing)
	sentID, sentMetadata := f.answers && req.Header.Has(idHeader), f.answers && req.Header.Has(metadataHeader)
	req.Header.DelFunc(isIstioHeader)
	tell := f.toUpstream.metadata != "" && !f.withholds(req, f.toUpstream.skipExternal)
	f.toUpstream.write(&req.Header, tell, tell)

	resp, err := next.RoundTrip(req)
	if err != nil {
		info.State = f.findUpstream.find(info, new(message.Header)).Record(info.State, peer.UpstreamKey, f.sharing)
		return nil, err
	}
	info.State = f.findUpstream.find(info, &resp.Header).Record(info.State, peer.UpstreamKey, f.sharing)
	resp.Header.DelFunc(isIstioHeader)
	tell = f.toClient.metadata != "" && (sentID || sentMetadata) && !f.withholds(req, f.toClient.skipExternal)
	f.toClient.write(&resp.Header, tell && sentID, tell && sentMetadata)
	return resp, nil
}

func isIstioHeader(field message.Field) bool {
	return field.Name == metadataHeader || field.Name == idHeader
}

// withholds reports whether the request's cluster is one with which no Istio headers are exchanged.
func (f *filter) withholds(req *message.Request, skipExternal bool) bool {
	entry, routed := req.Info.Route.(*route.Entry)
	if !routed {
		return false
	}
	cluster, found := f.clusters.Get(entry.ClusterName(req))
	if !found {
		return false
	}
	marks := cluster.Metadata()["istio"].GetFields()
	return marks["disable_mx"].GetBoolValue() || skipExternal && (marks["external"].GetBoolValue() || cluster.Name() == "PassthroughCluster")
}

// introduction is the headers by which we name ourselves to one side. Those that are empty are not sent.
type introduction struct {
	id, metadata, baggage string
	skipExternal          bool
}

func compileIntroduction(ctx extension.Context, methods []*httppeerpb.Config_PropagationMethod, labels []string) (in introduction) {
	local := peer.Local(ctx.Node, labels...)
	for _, method := range methods {
		if headers := method.GetIstioHeaders(); headers != nil {
			in.metadata, in.skipExternal = encodeHeader(&local), headers.GetSkipExternalClusters()
			if id := ctx.Node.GetId(); httpguts.ValidHeaderFieldValue(id) {
				in.id = id
			}
		} else if method.GetBaggage() != nil {
			in.baggage = local.Baggage()
		}
	}
	return in
}

func (in *introduction) write(header *message.Header, id, metadata bool) {
	if id && in.id != "" {
		header.Add(idHeader, in.id)
	}
	if metadata {
		header.Add(metadataHeader, in.metadata)
	}
	if in.baggage != "" {
		header.Set(baggageHeader, in.baggage)
	}
}

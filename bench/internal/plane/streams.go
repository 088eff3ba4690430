package plane

import (
	"context"
	"fmt"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

const clusterType = "type.googleapis.com/envoy.config.cluster.v3.Cluster"

// streams turns the messages of both protocols into requests.
type streams struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	requests chan<- request
}

func (s streams) StreamAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_StreamAggregatedResourcesServer) error {
	reply := func(typeURL, version string, resources []*discoveryv3.Resource) error {
		packed := make([]*anypb.Any, len(resources))
		for i, resource := range resources {
			packed[i] = resource.Resource
		}
		return stream.Send(&discoveryv3.DiscoveryResponse{TypeUrl: typeURL, VersionInfo: version, Nonce: version, Resources: packed})
	}
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		s.pass(stream.Context(), request{req.TypeUrl, req.ResponseNonce, len(req.ResourceNames), reply, rejection(req.ErrorDetail)})
	}
}

func (s streams) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	reply := func(typeURL, version string, resources []*discoveryv3.Resource) error {
		return stream.Send(&discoveryv3.DeltaDiscoveryResponse{TypeUrl: typeURL, SystemVersionInfo: version, Nonce: version, Resources: resources})
	}
	names := make(map[string]int)
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		names[req.TypeUrl] += len(req.ResourceNamesSubscribe) - len(req.ResourceNamesUnsubscribe)
		s.pass(stream.Context(), request{req.TypeUrl, req.ResponseNonce, names[req.TypeUrl], reply, rejection(req.ErrorDetail)})
	}
}

func (s streams) pass(ctx context.Context, req request) {
	select {
	case s.requests <- req:
	case <-ctx.Done():
	}
}

func rejection(detail *status.Status) error {
	if detail == nil {
		return nil
	}
	return fmt.Errorf("the proxy rejected its configuration: %.500s", detail.Message)
}

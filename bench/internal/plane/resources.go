package plane

import (
	"errors"
	"fmt"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Resources is a configuration that is encoded beforehand, so that the proxy does not wait for that.
// It is keyed by type URL.
type Resources map[string][]*discoveryv3.Resource

// Prefix is what the route to a service matches.
func Prefix(service int) string { return "/" + name(service) + "/" }

func name(service int) string { return fmt.Sprint("service-", service) }

// Build returns an EDS cluster for each of so many services, with one endpoint at a loopback port,
// and one virtual host with a route to each. Service 0 has the last route.
func Build(services int, port func(service int) int) (Resources, error) {
	all := make(Resources)
	var errs []error
	add := func(name string, message proto.Message) {
		resource, err := pack(name, message)
		if err != nil {
			errs = append(errs, err)
			return
		}
		all[resource.Resource.TypeUrl] = append(all[resource.Resource.TypeUrl], resource)
	}
	host := &routev3.VirtualHost{Name: "all", Domains: []string{"*"}}
	for service := services - 1; service >= 0; service-- {
		add(name(service), cluster(service))
		add(name(service), endpoints(service, port(service)))
		host.Routes = append(host.Routes, &routev3.Route{
			Match:  &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Prefix{Prefix: Prefix(service)}},
			Action: &routev3.Route_Route{Route: &routev3.RouteAction{ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: name(service)}}},
		})
	}
	add("routes", &routev3.RouteConfiguration{Name: "routes", VirtualHosts: []*routev3.VirtualHost{host}})
	return all, errors.Join(errs...)
}

func pack(name string, message proto.Message) (*discoveryv3.Resource, error) {
	packed, err := anypb.New(message)
	return &discoveryv3.Resource{Name: name, Version: "first", Resource: packed}, err
}

func cluster(service int) *clusterv3.Cluster {
	return &clusterv3.Cluster{
		Name:                 name(service),
		ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: clusterv3.Cluster_EDS},
		EdsClusterConfig: &clusterv3.Cluster_EdsClusterConfig{EdsConfig: &corev3.ConfigSource{
			ConfigSourceSpecifier: &corev3.ConfigSource_Ads{Ads: &corev3.AggregatedConfigSource{}},
			InitialFetchTimeout:   durationpb.New(0),
		}},
	}
}

func endpoints(service, port int) *endpointv3.ClusterLoadAssignment {
	address := &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
		Address: "127.0.0.1", PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: uint32(port)},
	}}}
	return &endpointv3.ClusterLoadAssignment{ClusterName: name(service), Endpoints: []*endpointv3.LocalityLbEndpoints{{
		LbEndpoints: []*endpointv3.LbEndpoint{{HostIdentifier: &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{Address: address}}}},
	}}}
}

package xds

import (
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
	"google.golang.org/protobuf/proto"
)

// Type is a kind of resource.
type Type struct {
	prototype proto.Message
	// noun names the kind for users.
	noun string
	// service and plural make up the names of the kind's own gRPC methods.
	service, plural string
	// restName ends the kind's REST path. It is empty if only the delta protocol carries the kind.
	restName string
	// rank is the kind's place among the requests that open a stream.
	rank int
	// complete is true if a state-of-the-world response removes what it leaves out.
	complete bool
	// foreignURL is set for a kind that is not Envoy's. See [ForeignType].
	foreignURL string
}

// RuntimeType is that of RTDS.
func RuntimeType() Type {
	return Type{(*runtimev3.Runtime)(nil), "runtime layer", "runtime.v3.Runtime", "Runtime", "runtime", 1, false, ""}
}

// ClusterType is that of CDS.
func ClusterType() Type {
	return Type{(*clusterv3.Cluster)(nil), "cluster", "cluster.v3.Cluster", "Clusters", "clusters", 2, true, ""}
}

// EndpointType is that of EDS.
func EndpointType() Type {
	return Type{(*endpointv3.ClusterLoadAssignment)(nil), "endpoint assignment", "endpoint.v3.Endpoint", "Endpoints", "endpoints", 3, false, ""}
}

// SecretType is that of SDS.
func SecretType() Type {
	return Type{(*tlsv3.Secret)(nil), "secret", "secret.v3.Secret", "Secrets", "secrets", 4, false, ""}
}

// ListenerType is that of LDS.
func ListenerType() Type {
	return Type{(*listenerv3.Listener)(nil), "listener", "listener.v3.Listener", "Listeners", "listeners", 5, true, ""}
}

// ExtensionConfigType is that of ECDS.
func ExtensionConfigType() Type {
	return Type{(*corev3.TypedExtensionConfig)(nil), "extension configuration", "extension.v3.ExtensionConfig", "ExtensionConfigs", "extension_configs", 6, false, ""}
}

// ScopedRouteType is that of SRDS.
func ScopedRouteType() Type {
	return Type{(*routev3.ScopedRouteConfiguration)(nil), "route scope", "route.v3.ScopedRoutes", "ScopedRoutes", "scoped-routes", 7, true, ""}
}

// RouteType is that of RDS.
func RouteType() Type {
	return Type{(*routev3.RouteConfiguration)(nil), "route configuration", "route.v3.Route", "Routes", "routes", 8, false, ""}
}

// VirtualHostType is that of VHDS.
func VirtualHostType() Type {
	return Type{(*routev3.VirtualHost)(nil), "virtual host", "route.v3.VirtualHost", "VirtualHosts", "", 9, false, ""}
}

// URL returns the type URL.
func (t Type) URL() string {
	if t.foreign() {
		return t.foreignURL
	}
	return "type.googleapis.com/" + string(proto.MessageName(t.prototype))
}

// method returns the full name of the kind's own gRPC method that starts with verb.
func (t Type) method(verb string) string {
	return "/envoy.service." + t.service + "DiscoveryService/" + verb + t.plural
}

func nameOf(msg proto.Message) string {
	if assignment, ok := msg.(*endpointv3.ClusterLoadAssignment); ok {
		return assignment.GetClusterName()
	}
	return msg.(interface{ GetName() string }).GetName()
}

// typeOf finds a kind by its URL.
func typeOf(url string) (Type, bool) {
	for _, t := range []Type{
		RuntimeType(), ClusterType(), EndpointType(), SecretType(), ListenerType(),
		ExtensionConfigType(), ScopedRouteType(), RouteType(), VirtualHostType(),
	} {
		if t.URL() == url {
			return t, true
		}
	}
	return Type{}, false
}

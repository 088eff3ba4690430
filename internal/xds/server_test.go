package xds_test

import (
	"fmt"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func oneOfEach(name string) map[xds.Type]proto.Message {
	return map[xds.Type]proto.Message{
		xds.RuntimeType():         layer(name),
		xds.ClusterType():         cluster(name, ""),
		xds.EndpointType():        &endpointv3.ClusterLoadAssignment{ClusterName: name},
		xds.SecretType():          &tlsv3.Secret{Name: name},
		xds.ListenerType():        &listenerv3.Listener{Name: name},
		xds.ExtensionConfigType(): &corev3.TypedExtensionConfig{Name: name},
		xds.ScopedRouteType():     &routev3.ScopedRouteConfiguration{Name: name},
		xds.RouteType():           &routev3.RouteConfiguration{Name: name},
		xds.VirtualHostType():     &routev3.VirtualHost{Name: name},
	}
}

type mode struct{ name, adsConfig, source string }

func (m mode) delta() bool { return strings.HasPrefix(m.name, "delta") }

func grpcModes() []mode {
	return []mode{{"xds", "", own(sotwAPI)}, {"ads", sotwAPI, ads}, {"delta", "", own(deltaAPI)}, {"delta-ads", deltaAPI, ads}}
}

func TestEveryTypeFromASnapshotCache(t *testing.T) {
	for _, m := range append(grpcModes(), mode{"rest", "", own(restAPI)}) {
		t.Run(m.name, func(t *testing.T) {
			server := xdstest.NewServerOf(t, xdstest.NewSnapshots(m.source == ads))
			r := newRig(t, server, m.adsConfig)
			wildcards := []*consumer{r.watch(m.source, xds.ListenerType()), r.watch(m.source, xds.ScopedRouteType())}
			if m.delta() {
				wildcards = append(wildcards, r.watch(m.source, xds.VirtualHostType()), r.watch(m.source, xds.VirtualHostType()))
			}
			var named []*consumer
			// Each snapshot renames everything, and the last comes from a server that has restarted.
			for _, name := range []string{"one", "two", "three"} {
				var resources []types.Resource
				for _, msg := range oneOfEach(name) {
					resources = append(resources, msg)
				}
				if name == "three" {
					server.Stop()
					server.Start()
				}
				server.SetAll(name, resources...)
				before := named
				named = nil
				for _, kind := range []xds.Type{xds.RuntimeType(), xds.EndpointType(), xds.SecretType(), xds.ExtensionConfigType(), xds.RouteType()} {
					named = append(named, r.watch(m.source, kind, name))
				}
				for _, c := range append(named, wildcards...) {
					c.await(t, name)
				}
				for _, c := range before {
					c.release()
				}
			}
			if n := r.log.Count("update rejected"); n > 0 {
				t.Errorf("%d rejections: %s", n, &r.log)
			}
		})
	}
}

func TestALinearCache(t *testing.T) {
	for _, m := range grpcModes() {
		t.Run(m.name, func(t *testing.T) {
			cds := xds.ClusterType()
			linear := cache.NewLinearCache(cds.URL())
			r := newRig(t, xdstest.NewServerOf(t, linear), m.adsConfig)
			a := r.watch(m.source, cds, "a")
			must(t, linear.UpdateResource("b", cluster("b", "1")))
			for i := range 20 {
				b := r.watch(m.source, cds, "b")
				b.await(t, "b=1")
				must(t, linear.UpdateResource("a", cluster("a", fmt.Sprint(i))))
				b.release()
				a.await(t, fmt.Sprint("a=", i))
			}
			must(t, linear.DeleteResource("a"))
			a.await(t, "")
		})
	}
}

func TestARejectionByWayOfARealServer(t *testing.T) {
	for _, m := range append(grpcModes(), mode{"rest", "", own(restAPI)}) {
		t.Run(m.name, func(t *testing.T) {
			server := xdstest.NewServer(t)
			r := newRig(t, server, m.adsConfig)
			c := r.watch(m.source, xds.ClusterType())
			server.SetAll("1", cluster("a", "1"))
			c.await(t, "a=1")
			server.SetAll("2", cluster("a", "bad"), cluster("b", "2"))
			c.await(t, "a=1 b=2")
			server.Stop()
			server.SetAll("3", cluster("a", "3"))
			server.Start()
			c.await(t, "a=3")
		})
	}
}

func TestAResponseOfAlmost100MiB(t *testing.T) {
	server := xdstest.NewServer(t)
	server.SetAll("1", &listenerv3.Listener{Name: "big", StatPrefix: strings.Repeat("x", 100<<20-1024)})
	newRig(t, server, sotwAPI).watch(ads, xds.ListenerType()).await(t, "big")
}

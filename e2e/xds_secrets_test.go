package e2e

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
)

func TestAListenerThatOnlyChangesTheFetchTimeoutKeepsItsSecret(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane, sds, ca := startControlPlane(t), startSDS(t), newCA(t, "CA")
		sds.pushCertificate("certificate", issue(t, ca, "in.test"))
		up := startUpstream(t, nil).cluster(h1).resource()
		push := func(version, timeout string) {
			secret := fromSDS("certificate", "initial_fetch_timeout: "+timeout)
			plane.set(version, listener{tls: "common_tls_context: {tls_certificate_sds_secret_configs: " + list(secret) + "}"}.resource(), up)
		}
		push("1", "600s")
		p := startProxy(t, plane.bootstrap(mode, sds.cluster()).String(), "--drain-time-s", "600")
		c := newClient(t, p.address("in"), h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "in.test"})
		handshakes := startLoad(t, []*client{c}, []string{"/"}, "Connection", "close")
		handshakes.await(t, 5)

		// The secret cannot come again, and the new listener would wait for it for ever.
		sds.stop()
		push("2", "0s")
		plane.waitAck(ldsType, "2")
		p.waitStat("listener_manager.listener_modified", 1)
		p.waitStat("listener_manager.total_listeners_warming", 0)
		handshakes.await(t, 20)
	}, modeADS, modeDeltaADS)
}

func TestADroppedTrustDomainIsRefused(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		plane, cas := startControlPlane(t), map[string]*devca.CA{"a": newCA(t, "a"), "b": newCA(t, "b")}
		own, up := issue(t, cas["a"], "in.test"), startUpstream(t, nil).cluster(h1).resource()
		in := listener{tls: "require_client_certificate: true, common_tls_context: " + mapping(inlineCertificate(own),
			"validation_context_sds_secret_config: {name: bundle, sds_config: "+mode.source()+"}")}.resource()
		trust := func(version string, domains ...string) {
			validator := &tlsv3.SPIFFECertValidatorConfig{}
			for _, name := range domains {
				validator.TrustDomains = append(validator.TrustDomains,
					&tlsv3.SPIFFECertValidatorConfig_TrustDomain{Name: name, TrustBundle: inlineBytes(cas[name].PEM())})
			}
			plane.setMessages(version, decodeResource(t, in), decodeResource(t, up), &tlsv3.Secret{
				Name: "bundle",
				Type: &tlsv3.Secret_ValidationContext{ValidationContext: &tlsv3.CertificateValidationContext{
					CustomValidatorConfig: &corev3.TypedExtensionConfig{Name: "spiffe", TypedConfig: must(anypb.New(validator))(t)},
				}},
			})
		}
		trust("both", "a", "b")
		p := startProxy(t, plane.bootstrap(mode).String())
		clientOf := func(domain string) *client {
			leaf := must(cas[domain].Issue(devca.Subject{URIs: []string{"spiffe://" + domain + "/workload"}}))(t)
			// With a session to resume, which must not get round the new bundle.
			return newClient(t, p.address("in"), h1, &tls.Config{
				RootCAs: cas["a"].Pool(), ServerName: "in.test", ClientSessionCache: tls.NewLRUClientSessionCache(1),
				GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil },
			})
		}
		fromA, fromB := startLoad(t, []*client{clientOf("a")}, []string{"/"}, "Connection", "close"), clientOf("b")
		fromB.get("/", "Connection", "close").want(t, 200, "ok")

		// Leaving the secret out is not how to withdraw it.
		plane.set("no secret", in, up)
		plane.waitAnswer(sdsType, "no secret")
		fromB.get("/", "Connection", "close").want(t, 200, "ok")

		trust("a alone", "a")
		plane.waitAck(sdsType, "a alone")
		if got, err := fromB.try(fromB.request(http.MethodGet, "/", nil)); err == nil {
			t.Errorf("a client of the dropped domain got %d", got.status)
		}
		p.waitLog("TLS handshake failed", "trust domain b")
		fromA.await(t, 10)
	}, modeADS, modeDeltaADS)
}

// breakingDelta is a delta ADS server that ends its first stream on sending a cluster. On the
// next it waits until it is asked for both the cluster and its secret, and answers in the given order.
type breakingDelta struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	resources map[string]*discoveryv3.Resource
	order     []string
	streams   atomic.Int64
}

func (s *breakingDelta) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	send := func(typeURL string) error {
		return stream.Send(&discoveryv3.DeltaDiscoveryResponse{TypeUrl: typeURL, Nonce: typeURL, Resources: []*discoveryv3.Resource{s.resources[typeURL]}})
	}
	first, unasked := s.streams.Add(1) == 1, map[string]bool{cdsType: true, sdsType: true}
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		if first {
			_ = send(cdsType)
			return status.Error(codes.Unavailable, "going away")
		}
		if !unasked[req.GetTypeUrl()] || req.GetTypeUrl() == sdsType && !slices.Contains(req.GetResourceNamesSubscribe(), s.resources[sdsType].GetName()) {
			continue
		}
		if delete(unasked, req.GetTypeUrl()); len(unasked) == 0 {
			for _, typeURL := range s.order {
				_ = send(typeURL)
			}
		}
	}
}

func TestAReconnectInTheMiddleOfWarming(t *testing.T) {
	t.Parallel()
	for name, order := range map[string][]string{"cluster first": {cdsType, sdsType}, "secret first": {sdsType, cdsType}, "secret alone": {sdsType}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ca := newCA(t, "CA")
			u := startTLSUpstream(t, serverTLS(issue(t, ca, "up.test"), nil), nil)
			up := cluster{endpoints: []string{u.address()}, tls: "common_tls_context: {validation_context_sds_secret_config: " +
				"{name: bundle, sds_config: {ads: {}, initial_fetch_timeout: 0s}}}"}
			bundle := xdsResource(sdsType, fmt.Sprintf("{name: bundle, validation_context: {trusted_ca: %s}}", inline(ca.PEM())))
			wrap := func(name, text string) *discoveryv3.Resource {
				return &discoveryv3.Resource{Name: name, Version: "1", Resource: must(anypb.New(decodeResource(t, text)))(t)}
			}
			ads := &breakingDelta{order: order, resources: map[string]*discoveryv3.Resource{cdsType: wrap("up", up.resource()), sdsType: wrap("bundle", bundle)}}
			socket, server := socketPath(t), grpc.NewServer()
			discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, ads)
			serveGRPC(server, must(net.Listen("unix", socket))(t))
			t.Cleanup(server.Stop)

			p := startProxy(t, bootstrap{
				listeners: []listener{{network: relayTo("up")}},
				clusters:  []cluster{{name: "xds", endpoints: []string{socket}, protocol: h2}},
				fields:    "dynamic_resources: " + mapping("ads_config: "+modeDeltaADS.api(), "cds_config: "+modeDeltaADS.source("initial_fetch_timeout: 0s")),
			}.String())
			p.client(h1).get("/").want(t, 200, "ok")
			wantEqual(t, "warming clusters", p.stat("cluster_manager.warming_clusters"), 0)
			wantEqual(t, "streams", ads.streams.Load(), 2)
		})
	}
}

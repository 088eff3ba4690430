package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/internal/devca"
)

// spiffeAgent is a Workload API for one stream of certificates, which a test feeds.
type spiffeAgent struct {
	workload.UnimplementedSpiffeWorkloadAPIServer
	root  []byte
	svids chan *workload.X509SVID
}

func (a *spiffeAgent) FetchX509SVID(_ *workload.X509SVIDRequest, stream grpc.ServerStreamingServer[workload.X509SVIDResponse]) error {
	for {
		select {
		case svid := <-a.svids:
			if err := stream.Send(&workload.X509SVIDResponse{Svids: []*workload.X509SVID{svid}}); err != nil {
				return err
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (a *spiffeAgent) FetchX509Bundles(_ *workload.X509BundlesRequest, stream grpc.ServerStreamingServer[workload.X509BundlesResponse]) error {
	err := stream.Send(&workload.X509BundlesResponse{Bundles: map[string][]byte{"spiffe://prod": a.root}})
	<-stream.Context().Done()
	return err
}

func TestWorkloadAPIGivesBothHalvesOfMTLS(t *testing.T) {
	t.Parallel()
	ca, socket, server := newCA(t, "prod"), socketPath(t), grpc.NewServer()
	root, _ := pem.Decode(ca.PEM())
	agent := &spiffeAgent{root: root.Bytes, svids: make(chan *workload.X509SVID, 1)}
	workload.RegisterSpiffeWorkloadAPIServer(server, agent)
	serveGRPC(server, must(net.Listen("unix", socket))(t))
	t.Cleanup(server.Stop)
	rotate := func(name string) {
		leaf := must(ca.Issue(devca.Subject{CommonName: name, URIs: []string{"spiffe://prod/web"}}))(t)
		agent.svids <- &workload.X509SVID{
			SpiffeId: "spiffe://prod/web", Bundle: root.Bytes, X509Svid: slices.Concat(leaf.TLS.Certificate...),
			X509SvidKey: must(x509.MarshalPKCS8PrivateKey(leaf.TLS.PrivateKey))(t),
		}
	}
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "api.test", "spiffe://prod/api"), ca), func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		_, _ = io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	})

	rotate("first")
	p := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters: []cluster{{endpoints: []string{u.address()}, tls: `common_tls_context: {
			tls_certificate_sds_secret_configs: [{name: svid}],
			combined_validation_context: {
				default_validation_context: {match_typed_subject_alt_names: [{san_type: URI, matcher: {exact: "spiffe://prod/api"}}]},
				validation_context_sds_secret_config: {name: domains}}}`}},
		fields: fmt.Sprintf(`bootstrap_extensions: [{name: sources, typed_config: {"@type": type.googleapis.com/sendling.secrets.v1.Sources,
			secrets: {svid: {spiffe_certificate: {socket: %q}}, domains: {spiffe_bundle: {socket: %[1]q}}}}}]`, socket),
	}.String())
	c := p.client(h1)
	c.get("/").want(t, 200, "first")
	rotate("second")
	eventually(t, "the new SVID is presented", func() bool { return c.get("/").body == "second" })

	server.Stop()
	p.waitLog("source failed", "source=svid", "last_value_usable=true")
	c.get("/").want(t, 200, "second")
}

package istioca_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/istioca"
	"github.com/sendling/sendling/internal/source/istioca/catest"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

const cart = "spiffe://cluster.local/ns/shop/sa/cart"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// istiod takes the token "good", or a certificate of its own.
type istiod struct {
	root            *devca.CA
	address, folder string
}

func startIstiod(t *testing.T) *istiod {
	root := must(devca.New("mesh"))
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(&tls.Config{
		Certificates: []tls.Certificate{must(root.Issue(devca.Subject{DNSNames: []string{"istiod.test"}})).TLS},
		ClientAuth:   tls.VerifyClientCertIfGiven, ClientCAs: root.Pool(),
	})))
	(&catest.Service{Signer: must(root.Intermediate("issuer")), Root: root, Identify: identify}).Register(server)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return &istiod{root: root, address: listener.Addr().String(), folder: t.TempDir()}
}

func identify(ctx context.Context) (string, error) {
	caller, _ := peer.FromContext(ctx)
	if chain := caller.AuthInfo.(credentials.TLSInfo).State.PeerCertificates; len(chain) > 0 {
		return chain[0].URIs[0].String(), nil
	}
	headers, _ := metadata.FromIncomingContext(ctx)
	if shown := fmt.Sprint(headers["authorization"], headers["clusterid"]); shown != "[Bearer good] [Kubernetes]" {
		return "", errors.New("cannot accept " + shown)
	}
	return cart, nil
}

func (d *istiod) start(t *testing.T, token, fields string) (identity, roots *source.Feed) {
	bench := sourcetest.Bench{Drivers: istioca.Drivers(), Directory: d.folder, Env: map[string]string{"TOKEN": token, "CA": string(d.root.PEM())}}
	set := must(bench.Compile(t, fmt.Sprintf(`{roots: {ca_bundle: {from: identity}}, identity: {istio_ca: {address: %q, token: {env: TOKEN},
		connection: {ca: {env: CA}, server_name: istiod.test}, state_directory: state, %s}}}`, d.address, fields)))
	return set.Lookup("identity"), set.Lookup("roots")
}

func (d *istiod) stateFile() string { return filepath.Join(d.folder, "state", "identity.json") }

// store writes version 1 of the state file, which must open in every later release.
func (d *istiod) store(t *testing.T, ca *devca.CA, id string, life time.Duration) {
	leaf := must(ca.Issue(devca.Subject{URIs: []string{id}, NotAfter: time.Now().Add(life)}))
	quote := func(text []byte) []byte { return must(json.Marshal(string(text))) }
	d.write(t, fmt.Sprintf(`{"version":1,"key":%s,"chain":%s,"roots":%s}`, quote(leaf.KeyPEM), quote(leaf.CertPEM), quote(ca.PEM())))
}

func (d *istiod) write(t *testing.T, state string) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(d.stateFile()), 0o700), os.WriteFile(d.stateFile(), []byte(state), 0o600)); err != nil {
		t.Fatal(err)
	}
}

// awaitIssued waits for a certificate that the server, and not the test, has signed.
func awaitIssued(t *testing.T, identity *source.Feed) {
	t.Helper()
	sourcetest.Await(t, identity, "a certificate from the CA", func() bool {
		value, ok := identity.Load()
		return ok && value.Certificate().Leaf.Issuer.CommonName == "issuer"
	})
}

func TestATokenGetsACertificateWithItsRoots(t *testing.T) {
	d := startIstiod(t)
	identity, roots := d.start(t, "good", "lifetime: 1h, identity: 'spiffe://*/ns/shop/sa/cart'")
	value := sourcetest.Next(t, identity, nil)
	if pair := value.Certificate(); len(pair.Certificate) != 2 || time.Until(value.Expires()).Round(10*time.Minute) != time.Hour {
		t.Errorf("got a chain of %d that expires at %v", len(pair.Certificate), value.Expires())
	}
	if got := sourcetest.Next(t, roots, nil).Roots(); len(got) != 1 || got[0].Subject.CommonName != "mesh" {
		t.Errorf("the roots are %v", got)
	}
	if mode := must(os.Stat(d.stateFile())).Mode(); mode != 0o600 {
		t.Errorf("the state has mode %v", mode)
	}

	restarted, _ := d.start(t, "stale", "lifetime: 3h")
	sourcetest.Await(t, restarted, "a renewal by mTLS", func() bool { return time.Until(restarted.Status().Expires) > 2*time.Hour })
}

func TestAStoredCertificateOutlastsTheToken(t *testing.T) {
	d := startIstiod(t)
	d.store(t, d.root, cart, time.Hour)
	identity, _ := d.start(t, "stale", "")
	awaitIssued(t, identity)
}

func TestUselessStateDoesNotHideAGoodToken(t *testing.T) {
	for name, store := range map[string]func(t *testing.T, d *istiod){
		"expired":           func(t *testing.T, d *istiod) { d.store(t, d.root, cart, -time.Hour) },
		"of another mesh":   func(t *testing.T, d *istiod) { d.store(t, must(devca.New("old")), cart, time.Hour) },
		"of another name":   func(t *testing.T, d *istiod) { d.store(t, d.root, cart+"s", time.Hour) },
		"damaged":           func(t *testing.T, d *istiod) { d.write(t, `{"version":1,"key":"`) },
		"of a later format": func(t *testing.T, d *istiod) { d.write(t, `{"version":2}`) },
	} {
		t.Run(name, func(t *testing.T) {
			d := startIstiod(t)
			store(t, d)
			identity, _ := d.start(t, "good", "identity: "+cart)
			awaitIssued(t, identity)
		})
	}
}

func TestFailuresSayWhyWithoutTheToken(t *testing.T) {
	for _, c := range []struct{ token, fields, want string }{
		{"canary", "", "Unauthenticated"},
		{"good", "cluster_id: other", "[other]"},
		{"good", "identity: " + cart + "s", "use a token of that service account"},
	} {
		identity, _ := startIstiod(t).start(t, c.token, c.fields)
		if got := sourcetest.Lack(t, identity).Error(); !strings.Contains(got, c.want) || strings.Contains(got, c.token) {
			t.Errorf("got %q, want %q and no token", got, c.want)
		}
	}
}

func TestFaultyDefinitions(t *testing.T) {
	for fields, want := range map[string]string{
		"address: 'https://istiod:15012', token: {file: t}": "not a host and a port",
		"address: 'a:1'": "set token",
		"address: 'a:1', token: {file: t}, identity: cart":                      "not a SPIFFE ID",
		"address: 'a:1', token: {file: t}, headers: {ClusterID: x}":             "a field of its own",
		"address: 'a:1', token: {file: t}, connection: {allow_plaintext: true}": "only over TLS",
	} {
		_, err := sourcetest.Bench{Drivers: istioca.Drivers()}.Compile(t, "a: {istio_ca: {"+fields+"}}")
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", fields, err, want)
		}
	}
}

package secret_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fixture is a store that has not started, and a resource to use it from.
type fixture struct {
	*secret.Store
	t        *testing.T
	resource *compile.Resource
	s        compile.Scope
	stats    stats.Store
	log      xdstest.Log

	files     *filewatch.Watcher
	calls     *controlplane.Dialer
	discovery *xds.Client
}

// newFixture takes the handler of the cluster "sds", which may be nil.
func newFixture(t *testing.T, sds message.Handler) *fixture {
	f := &fixture{t: t, resource: compiletest.NewResource(t)}
	f.s = f.resource.Scope()
	log, root := f.log.Logger(), f.stats.Root()
	f.files = filewatch.New(log)
	f.calls = controlplane.NewDialer(controlplane.Options{Log: log, Stats: root, Clusters: xdstest.Clusters{"sds": sds}, Files: f.files})
	f.discovery = xds.NewClient(xds.Options{Log: log, Node: &corev3.Node{Id: "n", Cluster: "c"}, Stats: root, Files: f.files, Calls: f.calls})
	f.Store = secret.NewStore(secret.Options{Log: log, Stats: root, Discovery: f.discovery, Files: f.files})
	t.Cleanup(f.Close)
	return f
}

func (f *fixture) Close() {
	f.discovery.Close()
	f.Store.Close()
	f.calls.Close()
	f.files.Close()
}

func (f *fixture) start() {
	f.t.Helper()
	compiletest.Start(f.t, f.resource)
	f.Start()
	f.discovery.Start()
}

func (f *fixture) counter(name string) uint64 { return f.stats.Root().Counter(name).Value() }

func (f *fixture) awaitCount(name string) {
	f.t.Helper()
	xdstest.Eventually(f.t, name, func() bool { return f.counter(name) > 0 })
}

func (f *fixture) staticToken(source *corev3.DataSource) *secret.Handle[secret.Token] {
	f.Define(f.s, tokenSecret("token", source))
	return f.Token(f.s, &tlsv3.SdsSecretConfig{Name: "token"})
}

func (f *fixture) inlineTrust(format string, args ...any) *secret.Handle[secret.Trust] {
	return f.InlineTrust(f.s, compiletest.Parse(f.t, new(tlsv3.CertificateValidationContext), fmt.Sprintf(format, args...)))
}

func inline[Text string | []byte](data Text) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: []byte(data)}}
}

func file(name string) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: name}}
}

func tokenSecret(name string, source *corev3.DataSource) *tlsv3.Secret {
	return &tlsv3.Secret{Name: name, Type: &tlsv3.Secret_GenericSecret{GenericSecret: &tlsv3.GenericSecret{Secret: source}}}
}

func certificateSecret(name string, leaf *devca.Leaf) *tlsv3.Secret {
	return &tlsv3.Secret{Name: name, Type: &tlsv3.Secret_TlsCertificate{
		TlsCertificate: &tlsv3.TlsCertificate{CertificateChain: inline(leaf.CertPEM), PrivateKey: inline(leaf.KeyPEM)},
	}}
}

const missing = "(missing)"

func valueOf(h *secret.Handle[secret.Token]) string {
	if token, ok := h.Load(); ok {
		return token.Value()
	}
	return missing
}

func wantToken(t *testing.T, h *secret.Handle[secret.Token], want string) {
	t.Helper()
	if got := valueOf(h); got != want {
		t.Errorf("token = %q, want %q", got, want)
	}
}

func awaitToken(t *testing.T, h *secret.Handle[secret.Token], want string) {
	t.Helper()
	xdstest.Eventually(t, "token "+want, func() bool { return valueOf(h) == want })
}

func load[T secret.Value](t *testing.T, h *secret.Handle[T]) *T {
	t.Helper()
	xdstest.Eventually(t, h.Name(), func() bool { _, ok := h.Load(); return ok })
	value, _ := h.Load()
	return value
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// replace writes a file by renaming, so that no test depends on how fast a write is.
func replace[Text string | []byte](t *testing.T, name string, data Text) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(name), 0o700))
	check(t, os.WriteFile(name+".tmp", []byte(data), 0o600))
	check(t, os.Rename(name+".tmp", name))
}

func newCA(t *testing.T) *devca.CA {
	ca, err := devca.New("test")
	check(t, err)
	return ca
}

func issue(t *testing.T, ca *devca.CA, subject devca.Subject) *devca.Leaf {
	leaf, err := ca.Issue(subject)
	check(t, err)
	return leaf
}

package transport

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func issue(ca *devca.CA, name string) *devca.Leaf {
	return must(ca.Issue(devca.Subject{CommonName: name, DNSNames: []string{name}}))
}

func eachVersion(t *testing.T, test func(t *testing.T, version uint16)) {
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		t.Run(tls.VersionName(version), func(t *testing.T) { test(t, version) })
	}
}

// The next few return configuration in the protobuf text format.

func socket(context, body string) string {
	return fmt.Sprintf("typed_config {[type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.%s] {%s}}", context, body)
}

func common(fields ...string) string { return "common_tls_context {" + strings.Join(fields, " ") + "}" }

func validation(fields ...string) string {
	return "validation_context {" + strings.Join(fields, " ") + "}"
}

func inline(field string, pem ...[]byte) string {
	return fmt.Sprintf("%s {inline_string: %q}", field, slices.Concat(pem...))
}

func trusting(ca *devca.CA) string { return inline("trusted_ca", ca.PEM()) }

func presenting(leaf *devca.Leaf) string {
	return "tls_certificates {" + inline("certificate_chain", leaf.CertPEM) + inline("private_key", leaf.KeyPEM) + "}"
}

func san(kind, exact string) string {
	return fmt.Sprintf("match_typed_subject_alt_names {san_type: %s matcher {exact: %q}}", kind, exact)
}

const (
	namedCertificate = `tls_certificate_sds_secret_configs {name: "billing-cert"}`
	namedBundle      = `validation_context_sds_secret_config {name: "billing-ca"}`
	fromSDS          = `sds_config {api_config_source {api_type: GRPC grpc_services {envoy_grpc {cluster_name: "sds"}}}}`
)

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// noClusters lets a secret be named that then never comes.
type noClusters struct{}

func (noClusters) RequireStatic(compile.Scope, string)     {}
func (noClusters) Handler(string) message.Handler          { return nil }
func (noClusters) Credentials(string) []compile.Credential { return nil }

type fixture struct {
	t        *testing.T
	dir      string
	resource *compile.Resource
	deps     Deps
	// warnings holds what was logged above the level of debug.
	warnings lockedBuffer
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, dir: t.TempDir()}
	f.deps.Log = slog.New(slog.NewTextHandler(&f.warnings, nil))
	f.resource = compile.NewResource(compile.Env{Log: f.deps.Log, LookupEnv: os.LookupEnv}, "")
	f.deps.Stats = new(stats.Store).Root()
	log := slog.New(slog.DiscardHandler)
	files := filewatch.New(log)
	t.Cleanup(files.Close)
	discovery := xds.NewClient(xds.Options{
		Log: log, Stats: f.deps.Stats, Node: &corev3.Node{Id: "test", Cluster: "test"},
		Calls: controlplane.NewDialer(controlplane.Options{Log: log, Stats: f.deps.Stats, Clusters: noClusters{}}),
	})
	f.deps.Secrets = secret.NewStore(secret.Options{Log: log, Stats: f.deps.Stats, Discovery: discovery, Files: files})
	t.Cleanup(f.deps.Secrets.Close)
	t.Cleanup(f.resource.Release)
	return f
}

func (f *fixture) compileClient(body string) *Client {
	return CompileClient(f.resource.Scope(), f.deps, compiletest.Parse(f.t, new(corev3.TransportSocket), socket("UpstreamTlsContext", body)))
}

func (f *fixture) compileServer(body string) *Server {
	return CompileServer(f.resource.Scope(), f.deps, compiletest.Parse(f.t, new(corev3.TransportSocket), socket("DownstreamTlsContext", body)))
}

func (f *fixture) client(body string) *Client {
	f.t.Helper()
	defer compiletest.Start(f.t, f.resource)
	return f.compileClient(body)
}

func (f *fixture) server(body string) *Server {
	f.t.Helper()
	defer compiletest.Start(f.t, f.resource)
	return f.compileServer(body)
}

func (f *fixture) write(name string, content ...[]byte) string {
	path := filepath.Join(f.dir, name)
	if err := os.WriteFile(path+".new", slices.Concat(content...), 0o600); err != nil {
		f.t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		f.t.Fatal(err)
	}
	return path
}

// defineSecrets backs namedCertificate and namedBundle with files.
func (f *fixture) defineSecrets(leaf *devca.Leaf, ca *devca.CA) {
	pair, bundle := f.write("pair.pem", leaf.CertPEM, leaf.KeyPEM), f.write("ca.pem", ca.PEM())
	for _, text := range []string{
		fmt.Sprintf(`name: "billing-cert" tls_certificate {certificate_chain {filename: %q} private_key {filename: %[1]q}}`, pair),
		fmt.Sprintf(`name: "billing-ca" validation_context {trusted_ca {filename: %q}}`, bundle),
	} {
		f.deps.Secrets.Define(f.resource.Scope(), compiletest.Parse(f.t, new(tlsv3.Secret), text))
	}
}

// rotate replaces a file, and waits until handle has the new value.
func rotate[T secret.Value](f *fixture, handle *secret.Handle[T], name string, content ...[]byte) {
	f.t.Helper()
	changed := handle.Changed()
	f.write(name, content...)
	select {
	case <-changed:
	case <-time.After(time.Minute):
		f.t.Fatalf("%s was not reloaded", name)
	}
}

func (f *fixture) wantWarning(parts ...string) {
	f.t.Helper()
	for _, part := range parts {
		if got := f.warnings.String(); !strings.Contains(got, part) {
			f.t.Errorf("log = %s\nwant %s", got, part)
		}
	}
}

func (f *fixture) wantCount(name string, want uint64) {
	f.t.Helper()
	if got := f.deps.Stats.Counter(name).Value(); got != want {
		f.t.Errorf("%s = %d, want %d", name, got, want)
	}
}

// socketPair returns the two ends of a loopback connection.
func socketPair(t *testing.T) (ours, theirs net.Conn) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	ours = must(net.Dial("tcp", listener.Addr().String()))
	theirs = must(listener.Accept())
	t.Cleanup(func() { ours.Close(); theirs.Close() })
	return ours, theirs
}

// outcome is a handshake with a plain crypto/tls peer, followed by one byte from the
// server, which also carries any ticket or late alert to the client.
type outcome struct {
	// peer is the connection as the peer saw it.
	peer         tls.ConnectionState
	err, peerErr error
	presented    *tls.Certificate
	verified     bool
}

func (o outcome) mustSucceed(t *testing.T) tls.ConnectionState {
	t.Helper()
	if o.err != nil || o.peerErr != nil {
		t.Fatalf("handshake: %v; the peer: %v", o.err, o.peerErr)
	}
	return o.peer
}

func dial(t *testing.T, c *Client, target Target, upstream *tls.Config) (o outcome) {
	ours, theirs := socketPair(t)
	var peer sync.WaitGroup
	peer.Go(func() {
		conn := tls.Server(theirs, upstream)
		_, o.peerErr = conn.Write([]byte{1})
		o.peer = conn.ConnectionState()
	})
	conn, err := c.Handshake(t.Context(), ours, target)
	if err == nil {
		if _, err = io.ReadFull(conn, make([]byte, 1)); err != nil {
			if refusal := c.Refusal(&message.UpstreamError{Err: err}, "billing:443"); refusal != nil {
				err = refusal
			}
		}
	}
	peer.Wait()
	o.err = err
	return o
}

func accept(t *testing.T, srv *Server, client *tls.Config) (o outcome) {
	ours, theirs := socketPair(t)
	var peer sync.WaitGroup
	peer.Go(func() {
		conn := tls.Client(theirs, client)
		_, o.peerErr = io.ReadFull(conn, make([]byte, 1))
		o.peer = conn.ConnectionState()
	})
	conn := &message.Conn{Conn: ours}
	if o.err = srv.Handshake(t.Context(), conn); o.err == nil {
		o.presented, o.verified = conn.LocalCertificate, conn.PeerVerified
		_, o.err = conn.Write([]byte{1})
	}
	peer.Wait()
	return o
}

func upstreamWith(leaf *devca.Leaf, version uint16) *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{leaf.TLS}, MaxVersion: version}
}

// clientWith presents leaf, if it is not nil, whatever CAs the server lists.
func clientWith(leaf *devca.Leaf, version uint16) *tls.Config {
	cfg := &tls.Config{InsecureSkipVerify: true, ServerName: "gateway.test", MaxVersion: version, ClientSessionCache: tls.NewLRUClientSessionCache(4)}
	if leaf != nil {
		cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil }
	}
	return cfg
}

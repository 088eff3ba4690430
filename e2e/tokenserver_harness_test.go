package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

// tokenDaemon is a running `sendling sds`, and the folder of its files.
type tokenDaemon struct {
	t          *testing.T
	folder     string
	cmd        *exec.Cmd
	audit, log *output
}

// newTokenDaemon writes files, given as name, content, name, content.
func newTokenDaemon(t *testing.T, files ...string) *tokenDaemon {
	d := &tokenDaemon{t: t, folder: filepath.Dir(socketPath(t))}
	for i := 0; i < len(files); i += 2 {
		d.write(files[i], files[i+1])
	}
	t.Cleanup(d.stop)
	return d
}

func (d *tokenDaemon) write(name, content string) {
	d.t.Helper()
	path := filepath.Join(d.folder, name)
	wantEqual(d.t, "writing", os.WriteFile(path+".new", []byte(content), 0o600), nil)
	wantEqual(d.t, "renaming", os.Rename(path+".new", path), nil)
}

// configure adds a socket and an admin port. ME stands for the test's uid.
func (d *tokenDaemon) configure(lines ...string) {
	text := strings.ReplaceAll(strings.Join(lines, "\n"), "uid: ME", fmt.Sprint("uid: ", os.Geteuid()))
	d.write("sds.yaml", "listen: unix://sds.sock\nadmin: 127.0.0.1:0\n"+text)
}

// start keeps the last configuration if it is given none.
func (d *tokenDaemon) start(lines ...string) *tokenDaemon {
	d.t.Helper()
	if lines != nil {
		d.configure(lines...)
	}
	d.cmd, d.audit, d.log = sendling(d.t, "sds", "-l", "trace", "-c", filepath.Join(d.folder, "sds.yaml")), new(output), new(output)
	d.cmd.Stdout, d.cmd.Stderr = d.audit, d.log
	if err := d.cmd.Start(); err != nil {
		d.t.Fatal(err)
	}
	d.log.waitLine(d.t, "protocol=admin")
	return d
}

func (d *tokenDaemon) stop() {
	if d.cmd == nil {
		return
	}
	_ = d.cmd.Process.Signal(syscall.SIGTERM)
	wantEqual(d.t, "the token server's exit", d.cmd.Wait(), nil)
	d.cmd = nil
	wantNoSecret(d.t, "the token server's output", d.audit.String()+d.log.String())
	if d.t.Failed() {
		d.t.Logf("the token server's output:\n%s%s", d.log, d.audit)
	}
}

func (d *tokenDaemon) kill() {
	_ = d.cmd.Process.Kill()
	_ = d.cmd.Wait()
	d.cmd = nil
}

func (d *tokenDaemon) socket() string { return filepath.Join(d.folder, "sds.sock") }

// cluster is the one that fromSDS refers to.
func (d *tokenDaemon) cluster() cluster {
	return cluster{name: "sds", endpoints: []string{d.socket()}, protocol: h2}
}

// port returns the address of the first TCP listener of a protocol.
func (d *tokenDaemon) port(protocol string) string {
	_, address, _ := strings.Cut(d.log.waitLine(d.t, "protocol="+protocol+" address=127."), "address=")
	return strings.TrimSpace(address)
}

func (d *tokenDaemon) admin(path string) reply {
	return newClient(d.t, d.port("admin"), h1, nil).get(path)
}

func (d *tokenDaemon) waitReady() {
	eventually(d.t, "the token server is ready", func() bool { return d.admin("/ready").status == http.StatusOK })
}

func (d *tokenDaemon) waitMetric(line string) {
	d.t.Helper()
	eventually(d.t, line, func() bool { return strings.Contains(d.admin("/metrics").body, line+"\n") })
}

// tokenCaller is a client made of go-control-plane's stubs and nothing of ours.
type tokenCaller struct {
	secretv3.SecretDiscoveryServiceClient
	t    *testing.T
	ctx  context.Context
	conn *grpc.ClientConn
	node *corev3.Node
}

// dial uses the socket, unless it is given TLS.
func (d *tokenDaemon) dial(secured *tls.Config) tokenCaller {
	target, transport := "unix://"+d.socket(), insecure.NewCredentials()
	if secured != nil {
		target, transport = d.port("sds"), credentials.NewTLS(secured)
	}
	conn := must(grpc.NewClient(target, grpc.WithTransportCredentials(transport), grpc.WithNoProxy()))(d.t)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	d.t.Cleanup(func() { cancel(); _ = conn.Close() })
	return tokenCaller{secretv3.NewSecretDiscoveryServiceClient(conn), d.t, ctx, conn, &corev3.Node{Id: "trust me"}}
}

func (c tokenCaller) bearing(token string) tokenCaller {
	c.ctx = metadata.AppendToOutgoingContext(c.ctx, "authorization", "Bearer "+token)
	return c
}

// fetch returns what it got as describeSecrets does, or the status code.
func (c tokenCaller) fetch(names ...string) string {
	resp, err := c.FetchSecrets(c.ctx, &discoveryv3.DiscoveryRequest{Node: c.node, ResourceNames: names})
	if err != nil {
		return status.Code(err).String()
	}
	return describeSecrets(c.t, resp.GetResources()...)
}

// describeSecrets gives NAME=TOKEN or NAME=KIND for each.
func describeSecrets(t *testing.T, resources ...*anypb.Any) string {
	var parts []string
	for _, packed := range resources {
		secret := new(tlsv3.Secret)
		wantEqual(t, "unpacking", packed.UnmarshalTo(secret), nil)
		var content string
		switch held := secret.GetType().(type) {
		case *tlsv3.Secret_GenericSecret:
			content = string(held.GenericSecret.GetSecret().GetInlineBytes())
		case *tlsv3.Secret_TlsCertificate:
			content = map[bool]string{true: "certificate", false: "empty certificate"}[held.TlsCertificate.GetPrivateKey() != nil]
		case *tlsv3.Secret_ValidationContext:
			content = "bundle"
		default:
			content = "no kind"
		}
		parts = append(parts, secret.GetName()+"="+content)
	}
	return strings.Join(parts, " ")
}

// tokenStream is state-of-the-world.
type tokenStream struct {
	secretv3.SecretDiscoveryService_StreamSecretsClient
	t     *testing.T
	names []string
	last  *discoveryv3.DiscoveryResponse
}

// watch starts from version, which is empty for a client that holds nothing.
func (c tokenCaller) watch(version string, names ...string) *tokenStream {
	s := &tokenStream{must(c.StreamSecrets(c.ctx))(c.t), c.t, names, nil}
	// A stream that has been refused says why on Recv.
	_ = s.Send(&discoveryv3.DiscoveryRequest{Node: c.node, TypeUrl: resource.SecretType, VersionInfo: version, ResourceNames: names})
	return s
}

func (s *tokenStream) read() string {
	s.t.Helper()
	s.last = must(s.Recv())(s.t)
	return describeSecrets(s.t, s.last.GetResources()...)
}

func (s *tokenStream) answer() *discoveryv3.DiscoveryRequest {
	return &discoveryv3.DiscoveryRequest{
		TypeUrl: resource.SecretType, ResourceNames: s.names, VersionInfo: s.last.GetVersionInfo(), ResponseNonce: s.last.GetNonce(),
	}
}

// want reads the next response, and accepts it.
func (s *tokenStream) want(secrets string) {
	s.t.Helper()
	wantEqual(s.t, "the response", s.read(), secrets)
	_ = s.Send(s.answer())
}

func (s *tokenStream) wantEnd(code codes.Code) {
	s.t.Helper()
	resp, err := s.Recv()
	wantEqual(s.t, "what came before the end", describeSecrets(s.t, resp.GetResources()...), "")
	wantEqual(s.t, "the stream's end", status.Code(err), code)
}

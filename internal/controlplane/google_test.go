package controlplane

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// grpcServer answers any method with 5 MiB, which is over grpc-go's own limit. It refuses,
// and quotes, a token that says "stale".
type grpcServer struct {
	address string
	latest  atomic.Pointer[metadata.MD]
}

func startServer(t *testing.T, network, address string, opts ...grpc.ServerOption) *grpcServer {
	listener := must(net.Listen(network, address))(t)
	s := &grpcServer{address: listener.Addr().String()}
	server := grpc.NewServer(append(opts, grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		md, _ := metadata.FromIncomingContext(stream.Context())
		s.latest.Store(&md)
		if token := s.header("authorization"); strings.Contains(token, "stale") {
			return status.Error(codes.Unauthenticated, "refused "+token)
		}
		return stream.SendMsg(wrapperspb.Bytes(make([]byte, 5<<20)))
	}))...)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return s
}

func (s *grpcServer) header(key string) string { return strings.Join(s.latest.Load().Get(key), ",") }

func (s *grpcServer) want(t *testing.T, key, want string) {
	t.Helper()
	if got := s.header(key); got != want {
		t.Errorf("%s = %q, want %q", key, got, want)
	}
}

func google(target string, fields ...string) string {
	return fmt.Sprintf(`google_grpc {target_uri: %q stat_prefix: "plane" %s}`, target, strings.Join(fields, " "))
}

func fromFile(name, fields string) string {
	return fmt.Sprintf(`call_credentials {from_plugin {name: %q typed_config {
		[type.googleapis.com/envoy.config.grpc_credential.v3.FileBasedMetadataConfig] {secret_data {filename: %q} %s}}}}`,
		fileBasedMetadata, name, fields)
}

func arg(name, value string) string {
	return fmt.Sprintf(`channel_args {args {key: %q value {%s}}}`, name, value)
}

func write[Text string | []byte](t *testing.T, name string, content Text) {
	t.Helper()
	if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// stream opens one, and returns how it ended.
func stream(t *testing.T, service *Service) error {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	s, err := service.Conn().NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, "/test.Test/Stream")
	if err != nil {
		return err
	}
	return s.RecvMsg(new(emptypb.Empty))
}

func wantCode(t *testing.T, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Fatalf("the call ended in %v, want %v", err, code)
	}
}

func TestGoogleTargets(t *testing.T) {
	tcp := startServer(t, "tcp", "127.0.0.1:0")
	unix := startServer(t, "unix", filepath.Join(t.TempDir(), "s"))
	byName := strings.Replace(tcp.address, "127.0.0.1", "localhost", 1)
	type destination struct {
		server    *grpcServer
		authority string
	}
	targets := map[string]destination{
		tcp.address: {tcp, tcp.address}, "ipv4:" + tcp.address: {tcp, tcp.address}, "dns:///" + byName: {tcp, byName},
		"unix:" + unix.address: {unix, "localhost"}, "unix://" + unix.address: {unix, "localhost"},
	}
	if name := rand.Text(); runtime.GOOS == "linux" {
		targets["unix-abstract:"+name] = destination{startServer(t, "unix", "@"+name), "localhost"}
	}
	for target, want := range targets {
		token := rand.Text()
		service := newFixture(t).service(google(target, `channel_credentials {local_credentials {}}`, `call_credentials {access_token: "`+token+`"}`))
		wantCode(t, invoke(t, service), codes.OK)
		want.server.want(t, "authorization", "Bearer "+token)
		want.server.want(t, ":authority", want.authority)
	}
}

func TestALocalOnlyDialChecksTheResolvedAddress(t *testing.T) {
	// The unspecified address reaches this machine, and is not a loopback one.
	_, port, _ := net.SplitHostPort(startServer(t, "tcp", "127.0.0.1:0").address)
	_, err := target{network: "tcp", address: "0.0.0.0:" + port}.dial(t.Context(), true)
	if err == nil || !strings.Contains(err.Error(), "not a loopback address") {
		t.Errorf("dial = %v", err)
	}
}

func TestGoogleMetadataAndArguments(t *testing.T) {
	server, f := startServer(t, "tcp", "127.0.0.1:0"), newFixture(t)
	file := filepath.Join(t.TempDir(), "token")
	write(t, file, "key")
	wantCode(t, stream(t, f.service(google(server.address, fromFile(file, `header_key: "X-Key"`), `channel_args {
		args {key: "grpc.default_authority" value {string_value: "plane.test"}}
		args {key: "grpc.primary_user_agent" value {string_value: "agent/1"}}
		args {key: "grpc.keepalive_time_ms" value {int_value: 30000}}}`)+
		`initial_metadata {key: "Share" value: "5%%"} initial_metadata {key: "id-bin" value: "\001"}`)), codes.OK)
	for key, want := range map[string]string{"x-key": "key", ":authority": "plane.test", "share": "5%", "id-bin": "\x01",
		"user-agent": "agent/1 grpc-go/" + grpc.Version} {
		server.want(t, key, want)
	}
	wantCode(t, stream(t, f.service(google(server.address, arg("grpc.max_receive_message_length", "int_value: 1024")))), codes.ResourceExhausted)
	wantCode(t, stream(t, f.service(google(server.address, arg("grpc.max_receive_message_length", "int_value: -1")))), codes.OK)
	small := f.service(google(server.address, arg("grpc.max_send_message_length", "int_value: 1")))
	wantCode(t, small.Conn().Invoke(t.Context(), "/test.Test/Call", wrapperspb.String("long"), new(emptypb.Empty)), codes.ResourceExhausted)

	var got []string
	for _, counter := range f.store.Counters() {
		got = append(got, fmt.Sprint(counter.Name, " ", counter.Stat.Value()))
	}
	wantLines(t, got, "grpc.plane.streams_closed_0 2", "grpc.plane.streams_closed_8 2", "grpc.plane.streams_total 4")
}

// retryAfter fails an attempt, has change write a file, and waits for the back-off that only that can end.
func retryAfter(t *testing.T, f *fixture, service *Service, want string, change func()) {
	t.Helper()
	const years = 10 * 365 * 24 * time.Hour
	service.backOff = backoff.Policy{Base: years, Max: years}
	s := service.Session()
	defer s.Close()
	var err error
	// Under TLS 1.3, a write may meet the closed connection before the alert is read.
	xdstest.Eventually(t, "a lock-out", func() bool {
		s.Begin()
		err = stream(t, service)
		s.failed(err)
		return len(f.Lockouts()) > 0
	})
	f.wantLockouts(fmt.Sprint(service, " ", want))
	change()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := s.Retry(ctx, err); err != nil {
		t.Fatalf("the new file did not end the back-off: %v", err)
	}
}

func TestATokenFileIsReadForEachStream(t *testing.T) {
	server, f := startServer(t, "tcp", "127.0.0.1:0"), newFixture(t)
	file := filepath.Join(t.TempDir(), "token")
	service := f.service(google(server.address, `credentials_factory_name: "`+fileBasedMetadata+`"`, fromFile(file, `header_prefix: "Bearer "`)))
	retryAfter(t, f, service, fmt.Sprintf("cannot be called without token %q (it has not arrived, or is empty or unusable)", file),
		func() { write(t, file, "stale"+jwtExpiring(60)) })
	if server.latest.Load() != nil {
		t.Error("a call was made without the token")
	}
	for _, err := range []error{stream(t, service), invoke(t, service)} {
		if !strings.HasSuffix(fmt.Sprint(err), "refused Bearer [redacted]") {
			t.Errorf("the call ended in %v", err)
		}
	}
	retryAfter(t, f, service, fmt.Sprintf("rejected token %q (expired at 1970-01-01T00:01:00Z) with gRPC status Unauthenticated", file),
		func() { write(t, file, "\ufefffresh\r\n") })
	wantCode(t, stream(t, service), codes.OK)
	server.want(t, "authorization", "Bearer fresh")
}

func TestSSLCredentials(t *testing.T) {
	ca, dir := must(devca.New("ca"))(t), t.TempDir()
	server := startServer(t, "tcp", "127.0.0.1:0", grpc.Creds(credentials.NewTLS(&tls.Config{
		Certificates: []tls.Certificate{must(ca.Issue(devca.Subject{DNSNames: []string{"plane.test"}}))(t).TLS},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    ca.Pool(),
	})))
	chain, key := filepath.Join(dir, "chain"), filepath.Join(dir, "key")
	issue := func(notAfter time.Time) {
		leaf := must(ca.Issue(devca.Subject{CommonName: "proxy", NotAfter: notAfter}))(t)
		write(t, chain, leaf.CertPEM)
		write(t, key, leaf.KeyPEM)
	}
	ssl := func(roots string) string {
		return fmt.Sprintf(`channel_credentials {ssl_credentials {%s cert_chain {filename: %q} private_key {filename: %q}}}`, roots, chain, key)
	}
	trusting := ssl(fmt.Sprintf(`root_certs {inline_string: %q}`, ca.PEM()))
	named := arg("grpc.ssl_target_name_override", `string_value: "plane.test"`)

	issue(time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC))
	f := newFixture(t)
	service := f.service(google(server.address, trusting, named))
	retryAfter(t, f, service, fmt.Sprintf("rejected certificate %q (expired at 2020-01-01T00:00:00Z) with TLS alert: expired certificate", chain),
		func() { issue(time.Time{}) })
	wantCode(t, stream(t, service), codes.OK)
	server.want(t, ":authority", "plane.test")

	wantCode(t, stream(t, f.service(google(server.address, trusting, `channel_args {
		args {key: "grpc.default_authority" value {string_value: "tenant.test"}}
		args {key: "grpc.ssl_target_name_override" value {string_value: "plane.test"}}}`))), codes.OK)
	server.want(t, ":authority", "tenant.test")

	for name, config := range map[string]string{"another name": trusting, "the system's roots": ssl("") + named} {
		if err := stream(t, f.service(google(server.address, config))); !strings.Contains(fmt.Sprint(err), "failed to verify certificate") {
			t.Errorf("with %s, the call ended in %v", name, err)
		}
	}
}

func TestTheFileFactoryDefaultsToTLSBeyondThisMachine(t *testing.T) {
	service := newFixture(t).service(google("plane.test:443", `credentials_factory_name: "`+fileBasedMetadata+`"`, fromFile("token", "")))
	if service.conn.(*channel).tls == nil {
		t.Error("the token would be sent in plaintext")
	}
}

func TestClosingTheDialerEndsItsStreams(t *testing.T) {
	server, f := startServer(t, "tcp", "127.0.0.1:0"), newFixture(t)
	service := f.service(google(server.address))
	open := must(service.Conn().NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, "/test.Test/Stream"))(t)
	f.Close()
	if err := open.RecvMsg(new(emptypb.Empty)); err == nil {
		t.Error("the stream outlived the dialer")
	}
	wantCode(t, stream(t, service), codes.Canceled)
}

// None of these is ever dialled.
func TestRefusedServices(t *testing.T) {
	const local, remote, token = "127.0.0.1:1", "plane.test:1", `call_credentials {access_token: "t"}`
	ssl := func(fields string) string { return google(local, "channel_credentials {ssl_credentials {"+fields+"}}") }
	tests := []struct{ name, config, want string }{
		{"an unknown cluster", `envoy_grpc {cluster_name: "other"}`, `envoy_grpc.cluster_name: there is no cluster named "other"`},
		{"a back-off that shrinks", `envoy_grpc {cluster_name: "xds" retry_policy {retry_back_off {base_interval {seconds: 2} max_interval {seconds: 1}}}}`,
			"shorter than base_interval"},
		{"metadata from a request", viaCluster + `initial_metadata {key: "k" value: "%REQ(a)%"}`, "refers to a request"},
		{"reserved metadata", viaCluster + `initial_metadata {key: "TE" value: "x"}`, "te cannot be metadata"},
		{"gRPC's own metadata", google(local) + `initial_metadata {key: "grpc-timeout" value: "1S"}`, "gRPC reserves grpc-timeout"},
		{"a key beyond gRPC's", google(local) + `initial_metadata {key: "a!" value: "x"}`, "not a valid key"},
		{"a value beyond ASCII", google(local) + `initial_metadata {key: "a" value: "é"}`, "printable ASCII only"},
		{"another scheme", google("xds:///plane"), "not a supported target"},
		{"a URL", google("https://plane.test:443"), "not a supported target"},
		{"a name server", google("dns://127.0.0.1/plane.test:1"), "not a supported target"},
		{"a socket with a host", google("unix://run/socket"), "not a supported target"},
		{"a token in plaintext", google(remote, token), "call_credentials: the token would cross the network"},
		{"a file's token in plaintext", google(remote, fromFile("token", "")), "would cross the network"},
		{"a name that only starts locally", google("localhost.plane.test:1", token), "would cross the network"},
		{"local credentials elsewhere", google(remote, `channel_credentials {local_credentials {}}`), "not on this machine"},
		{"google_default", google(local, `channel_credentials {google_default {}}`), "google_default"},
		{"google_compute_engine", google(local, `call_credentials {google_compute_engine {}}`), "google_compute_engine"},
		{"sts_service without an exchanger", google(local, `call_credentials {sts_service {subject_token_path: "p" subject_token_type: "t"}}`), "cannot be exchanged here"},
		{"another plugin", google(local, `call_credentials {from_plugin {name: "aws"}}`), `plugin "aws" is not supported`},
		{"another factory", google(local, `credentials_factory_name: "aws"`), `factory "aws" is not supported`},
		{"an empty token", google(local, `call_credentials {access_token: " "}`), "access_token is empty"},
		{"two tokens for one key", google(local, token, fromFile("token", "")), "sets authorization too"},
		{"a prefix with a line break", google(local, fromFile("token", `header_prefix: "a\n"`)), "cannot start a header's value"},
		{"roots that are none", ssl(`root_certs {inline_string: "x"}`), "root_certs holds no certificate"},
		{"empty roots", ssl(`root_certs {inline_string: ""}`), "root_certs: it is empty"},
		{"a chain alone", ssl(`cert_chain {inline_string: "x"}`), "only one of cert_chain and private_key"},
		{"a missing chain", ssl(`cert_chain {filename: "absent"} private_key {filename: "absent"}`), "open absent"},
		{"a pasted key", ssl(`private_key {filename: "-----BEGIN KEY"}`), "holds a file's content"},
		{"a proxy", google(local, arg("grpc.http_proxy", `string_value: "x"`)), "not supported"},
		{"text for a number", google(local, arg("grpc.keepalive_time_ms", `string_value: "1"`)), "not a number"},
		{"a number for a name", google(local, arg("grpc.default_authority", `int_value: 1`)), "not a host name"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, resource := newFixture(t).compile(tt.config)
			compiletest.WantProblem(t, resource, tt.want)
		})
	}
}

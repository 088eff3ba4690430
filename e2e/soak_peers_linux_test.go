package e2e

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
)

// The peers. An upstream's name is also that of its cluster, and its token's audience.
const (
	soakControlPlane     = "control-plane"
	soakTokenServer      = "token-server"
	soakIdentityProvider = "identity-provider"
	soakHTTP1            = "http1"
	soakHTTP2            = "http2"
	soakGRPC             = "grpc"
	soakEcho             = "echo"
	// soakSteady is an echo server that is never touched, so that a tunnel to it has to last.
	soakSteady = "steady"
)

var (
	soakUpstreams = []string{soakHTTP1, soakHTTP2, soakGRPC, soakEcho}
	soakVictims   = slices.Concat(soakUpstreams, []string{soakControlPlane, soakTokenServer, soakIdentityProvider})
)

const (
	soakRoleVariable, soakAddressVariable = "SOAK_ROLE", "SOAK_ADDRESS"

	// These start the lines that peers write for the test.
	soakPeerReady, soakPeerViolation, soakPlaneEvent = "peer is ready", "violation: ", "plane: "

	soakSumHeader, soakSightingHeader = "x-sha256", "x-sighting"
)

// soakPeer is the test binary in a process of its own. It serves until it is killed.
type soakPeer struct {
	soakFolder
	role string
}

func playSoakPeer(t *testing.T, role string) {
	p, address := soakPeer{soakFolder(os.TempDir()), role}, os.Getenv(soakAddressVariable)
	if role == soakControlPlane {
		p.serveXDS(t, address)
	}
	socket := must(net.Listen("tcp4", address))(t)
	fmt.Println(soakPeerReady)
	web := &http.Server{Handler: http.HandlerFunc(p.echoHTTP), ErrorLog: slog.NewLogLogger(slog.NewTextHandler(os.Stderr, nil), slog.LevelInfo)}
	switch role {
	case soakHTTP1, soakHTTP2:
		t.Fatal(web.Serve(tls.NewListener(socket, p.serverTLS())))
	case soakGRPC:
		server := grpc.NewServer(grpc.Creds(credentials.NewTLS(p.serverTLS())))
		testpb.RegisterTestServiceServer(server, soakService{peer: p})
		t.Fatal(server.Serve(socket))
	case soakIdentityProvider:
		// Or the proxies would rest with more or fewer idle connections to it, by chance.
		web.SetKeepAlivesEnabled(false)
		web.Handler = http.HandlerFunc(p.provideIdentity)
		t.Fatal(web.Serve(socket))
	case soakEcho:
		t.Fatal(serveSoakEcho(socket))
	}
}

func serveSoakEcho(socket net.Listener) error {
	for {
		conn, err := socket.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func (p soakPeer) violate(format string, args ...any) {
	fmt.Println(soakPeerViolation + fmt.Sprintf(format, args...))
}

func (p soakPeer) serverTLS() *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return p.tlsConfig(p.role, "h2", "http/1.1"), nil
	}}
}

// authorization reports a credential in any other header.
func (p soakPeer) authorization(headers map[string][]string) (value string) {
	for name, values := range headers {
		if joined := strings.Join(values, ","); strings.EqualFold(name, "authorization") {
			value = joined
		} else if holdsSoakSecret(joined) {
			p.violate("the header %s holds a credential", name)
		}
	}
	return value
}

// bearer reports any credential but a token for this peer.
func (p soakPeer) bearer(headers map[string][]string) (soakToken, bool) {
	value := p.authorization(headers)
	token, ok := parseSoakToken(strings.TrimPrefix(value, "Bearer "), p.role)
	if !ok && value != "" {
		p.violate("got a credential that is not for it: %q", strings.ReplaceAll(value, secretMark, ""))
	}
	return token, ok
}

// admit returns what it saw of the caller's credentials.
func (p soakPeer) admit(headers map[string][]string, state *tls.ConnectionState) (sighting string, ok bool) {
	token, ok := p.bearer(headers)
	seen := soakSighting{token: token.generation, expiry: token.expiry, certificate: soakLeafGeneration(state)}
	return seen.String(), ok && (token.expiry == 0 || time.Now().UnixMilli() < token.expiry)
}

func soakSum(body []byte) string { return fmt.Sprintf("%x", sha256.Sum256(body)) }

func (p soakPeer) echoHTTP(w http.ResponseWriter, r *http.Request) {
	sighting, ok := p.admit(r.Header, r.TLS)
	if !ok {
		http.Error(w, "the token is missing or expired", http.StatusUnauthorized)
		return
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	if soakSum(body) != r.Header.Get(soakSumHeader) {
		p.violate("a request's body of %d bytes does not match its checksum", len(body))
	}
	w.Header().Set(soakSightingHeader, sighting)
	if r.ContentLength >= 0 {
		w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	}
	_, _ = w.Write(body)
}

type soakService struct {
	testpb.UnimplementedTestServiceServer
	peer soakPeer
}

func (s soakService) admit(ctx context.Context) error {
	headers, _ := metadata.FromIncomingContext(ctx)
	caller, _ := peer.FromContext(ctx)
	sighting, ok := s.peer.admit(headers, new(caller.AuthInfo.(credentials.TLSInfo).State))
	if !ok {
		return status.Error(codes.Unauthenticated, "the token is missing or expired")
	}
	return grpc.SetHeader(ctx, metadata.Pairs(soakSightingHeader, sighting))
}

func (s soakService) UnaryCall(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: req.GetPayload()}, s.admit(ctx)
}

func (s soakService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	err := s.admit(stream.Context())
	for err == nil {
		var req *testpb.StreamingOutputCallRequest
		if req, err = stream.Recv(); err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()})
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// soakTokenLife has many tokens expire in a long soak. In a single round none does, however slow the machine.
func soakTokenLife() time.Duration {
	if *soakDuration > 0 {
		return time.Minute
	}
	return time.Hour
}

// provideIdentity serves the key set, and tokens for the upstream that the client is named after.
// A token has the generation of the client secret that bought it.
func (p soakPeer) provideIdentity(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if authorization := p.authorization(r.Header); r.URL.Path == "/keys" {
		if authorization != "" {
			p.violate("a request for keys has a credential")
		}
		_, _ = io.WriteString(w, p.read("keys.json"))
		return
	}
	upstream, password, _ := r.BasicAuth()
	secret, ok := parseSoakToken(password, soakClientOf(upstream))
	if !ok {
		p.violate("the client %q sent a secret that is not its own", upstream)
		http.Error(w, `{"error": "invalid_client"}`, http.StatusUnauthorized)
		return
	}
	token := soakToken{upstream, secret.generation, time.Now().Add(soakTokenLife()).UnixMilli()}
	_, _ = fmt.Fprintf(w, `{"access_token": %q, "token_type": "Bearer", "expires_in": %.0f}`, token, soakTokenLife().Seconds())
}

// soakPlane is what the control plane is to serve, and in the test also what it has reported.
type soakPlane struct {
	Token     string
	Version   string
	Resources []string

	// generation is that of the last good configuration.
	generation int
	events     soakTally
}

const soakStreamEvent = "stream"

func soakTokenEvent(generation int) string { return fmt.Sprint("token ", generation) }

func soakAnswerEvent(typeURL, version string, accepted bool) string {
	return fmt.Sprintf("version %s of %s accepted=%t", version, path.Ext(typeURL)[1:], accepted)
}

// serveXDS follows the file plane.json, and never returns. A new token ends the streams that used the old one.
func (p soakPeer) serveXDS(t *testing.T, address string) {
	inspect := grpc.InTapHandle(func(ctx context.Context, call *tap.Info) (context.Context, error) {
		p.bearer(call.Header)
		return ctx, nil
	})
	plane := &controlPlane{
		t: t, options: controlPlaneOptions{loopback: true, tls: p.serverTLS(), grpc: []grpc.ServerOption{inspect}},
		address: address, restAddress: "127.0.0.1:0", snapshots: cache.NewSnapshotCache(false, everyNode{}, nil), stopServers: func() {},
	}
	var file, token, version string
	var streams, answers int
	for range time.Tick(25 * time.Millisecond) {
		if latest := p.read("plane.json"); latest != file {
			var wanted soakPlane
			if err := json.Unmarshal([]byte(latest), &wanted); err != nil {
				t.Fatal(err)
			}
			if wanted.Version != version {
				plane.set(wanted.Version, wanted.Resources...)
			}
			if wanted.Token != token {
				plane.demandToken(wanted.Token)
				plane.restart()
				fmt.Println(soakPeerReady)
			}
			file, token, version = latest, wanted.Token, wanted.Version
		}
		plane.mu.Lock()
		for _, headers := range plane.calls[streams:] {
			admitted, _ := p.bearer(headers)
			fmt.Println(soakPlaneEvent + soakStreamEvent)
			fmt.Println(soakPlaneEvent + soakTokenEvent(admitted.generation))
		}
		for _, answer := range plane.answers[answers:] {
			fmt.Println(soakPlaneEvent + soakAnswerEvent(answer.typeURL, answer.version, answer.rejection == ""))
			if answer.rejection != "" {
				fmt.Printf("the reason: %q\n", answer.rejection)
			}
		}
		streams, answers = len(plane.calls), len(plane.answers)
		plane.mu.Unlock()
	}
}

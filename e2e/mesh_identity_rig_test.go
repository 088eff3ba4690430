package e2e

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	grpcpeer "google.golang.org/grpc/peer"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source/istioca/catest"
)

const (
	istiodName = "istiod.istio-system.svc"
	// credentialFlightTime is how long ago a credential may have expired that was valid when it was sent.
	credentialFlightTime = time.Second
)

// mockIstiod is xDS and the CA on one TLS port. Showing it anything expired fails the test.
type mockIstiod struct {
	*meshPlane
	ca    *devca.CA
	roots string
	key   []byte
	// tokensOnly makes a certificate prove nothing.
	tokensOnly, caDown atomic.Bool
	issued, rounds     atomic.Int64

	shownMu sync.Mutex
	// shown has the metadata of each call that was let in.
	shown []metadata.MD
}

// startMockIstiod takes a nil listen for a loopback port.
func startMockIstiod(t *testing.T, listen func() net.Listener) *mockIstiod {
	m := &mockIstiod{ca: newCA(t, "mesh"), key: []byte(rand.Text())}
	m.roots = writeFile(t, "root-cert.pem", string(m.ca.PEM()))
	leaf := must(m.ca.Issue(devca.Subject{DNSNames: []string{istiodName}}))(t)
	service := &catest.Service{Signer: m.ca, Root: m.ca, Identify: func(ctx context.Context) (string, error) {
		id, err := m.identify(ctx, t)
		if m.caDown.Load() {
			return "", errors.New("the CA is down")
		}
		if err == nil {
			m.issued.Add(1)
		}
		return id, err
	}}
	m.meshPlane = startMeshPlane(t, meshPlaneOptions{
		listen: listen, register: service.Register,
		tls: &tls.Config{Certificates: []tls.Certificate{leaf.TLS}, ClientAuth: tls.RequestClientCert, VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 {
				return nil
			}
			if late := time.Since(state.PeerCertificates[0].NotAfter); late > credentialFlightTime {
				t.Errorf("a certificate was shown %v after it expired", late)
			}
			_, err := state.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: m.ca.Pool()})
			return err
		}},
		authenticate: func(ctx context.Context) error {
			_, err := m.identify(ctx, t)
			return err
		},
	})
	return m
}

func (m *mockIstiod) identify(ctx context.Context, t *testing.T) (id string, err error) {
	headers, _ := metadata.FromIncomingContext(ctx)
	err = errors.New("no credential was shown")
	for _, header := range headers["authorization"] {
		var claims jwt.RegisteredClaims
		_, err = jwt.ParseWithClaims(strings.TrimPrefix(header, "Bearer "), &claims, func(*jwt.Token) (any, error) { return m.key, nil },
			jwt.WithAudience("istio-ca"), jwt.WithExpirationRequired())
		if errors.Is(err, jwt.ErrTokenExpired) && time.Since(claims.ExpiresAt.Time) > credentialFlightTime {
			t.Errorf("a token was shown %v after it expired", time.Since(claims.ExpiresAt.Time))
		}
		id = meshIdentity(claims.Subject)
	}
	caller, _ := grpcpeer.FromContext(ctx)
	if chain := caller.AuthInfo.(credentials.TLSInfo).State.PeerCertificates; len(chain) > 0 && !m.tokensOnly.Load() {
		id, err = chain[0].URIs[0].String(), nil
	}
	if err == nil {
		m.shownMu.Lock()
		defer m.shownMu.Unlock()
		m.shown = append(m.shown, headers)
	}
	return id, err
}

// wasShown reports whether a call that was let in had the header.
func (m *mockIstiod) wasShown(name, value string) bool {
	m.shownMu.Lock()
	defer m.shownMu.Unlock()
	return slices.ContainsFunc(m.shown, func(headers metadata.MD) bool { return slices.Contains(headers[name], value) })
}

// token is a JWT that a proxy's log would betray, were it to quote one.
func (m *mockIstiod) token(account, audience string, life time.Duration) string {
	claims := jwt.RegisteredClaims{Subject: account, Audience: []string{audience}, ExpiresAt: jwt.NewNumericDate(time.Now().Add(life).Round(time.Second))}
	token := jwt.NewWithClaims(jwt.SigningMethodHS256, claims)
	// This name comes first, and is as long as puts the mark at the start of a group of base64.
	token.Header["a"] = secretMark
	return must(token.SignedString(m.key))(m.t)
}

// serveTokens gives tokens of 2 s for the audience that is asked for.
func (m *mockIstiod) serveTokens(account string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Metadata-Flavor") != "Test" {
			http.Error(w, "a header is missing", http.StatusForbidden)
			return
		}
		fmt.Fprint(w, m.token(account, r.URL.Query().Get("audience"), 2*time.Second))
	}
}

// rotateToken keeps a token of 2 s in a file.
func (m *mockIstiod) rotateToken(path, account string) {
	rotate := func() { swapFile(m.t, path, m.token(account, "istio-ca", 2*time.Second)) }
	rotate()
	var rotating sync.WaitGroup
	m.t.Cleanup(rotating.Wait)
	rotating.Go(func() {
		for tick := time.Tick(500 * time.Millisecond); ; rotate() {
			select {
			case <-tick:
			case <-m.t.Context().Done():
				return
			}
		}
	})
}

// environment joins the workload of that name to this control plane.
func (m *mockIstiod) environment(name string, more ...string) []string {
	return append(istiodEnvironment(m.address, m.roots, name), more...)
}

func istiodEnvironment(address, roots, name string) []string {
	return []string{
		"PROXY_MODE=dedicated", "PROXY_WORKLOAD_INFO=" + meshNamespace + "/" + name + "/" + name,
		"XDS_ADDRESS=" + address, "XDS_ROOT_CA=" + roots, "ALT_XDS_HOSTNAME=" + istiodName,
		"CA_ADDRESS=" + address, "CA_ROOT_CA=" + roots, "ALT_CA_HOSTNAME=" + istiodName,
	}
}

// dropAndUpdate cuts every stream, and waits until a change has reached the proxy over a new one.
func (m *mockIstiod) dropAndUpdate(p *proxy) {
	m.t.Helper()
	m.dropStreams()
	marker := meshWorkload("marker", "127.0.8.9")
	marker.CanonicalRevision = fmt.Sprint("round-", m.rounds.Add(1), "-end")
	m.put(marker)
	waitMeshShows(p, marker.GetCanonicalRevision())
}

func (m *mockIstiod) churnUntil(p *proxy, what string, holds func() bool) {
	m.t.Helper()
	eventually(m.t, what, func() bool {
		m.dropAndUpdate(p)
		return holds()
	})
}

func waitMeshShows(p *proxy, text string) {
	p.t.Helper()
	eventually(p.t, "/mesh shows "+text, func() bool { return strings.Contains(p.admin("/mesh").body, text) })
}

// onFreeMeshPorts puts every port on loopback, ahead of the variables that follow.
func onFreeMeshPorts(environment []string) (all []string) {
	for _, port := range strings.Fields("HBONE INBOUND OUTBOUND CONNECT READINESS METRICS ADMIN") {
		all = append(all, "SENDLING_"+port+"_ADDRESS=127.0.0.1:0")
	}
	return append(append(all, "SENDLING_DNS_ADDRESS=off", "ENABLE_ORIG_SRC=false", "CONNECTION_TERMINATION_DEADLINE=0s"), environment...)
}

// meshCommand sees none of the test's own variables.
func meshCommand(t *testing.T, environment []string, flags ...string) *exec.Cmd {
	cmd := sendling(t, append([]string{"mesh"}, flags...)...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}, environment...)
	return cmd
}

// launchMesh is launchProxy for `sendling mesh`, on free ports.
func launchMesh(t *testing.T, environment []string, flags ...string) *proxy {
	t.Helper()
	return launchMeshCommand(t, meshCommand(t, onFreeMeshPorts(environment), flags...))
}

func launchMeshCommand(t *testing.T, cmd *exec.Cmd) *proxy {
	t.Helper()
	addressFile := filepath.Join(t.TempDir(), "admin")
	cmd.Args = append(cmd.Args, "-l", "trace", "--admin-address-path", addressFile)
	p := &proxy{t: t, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(p.stopAndInspect)
	t.Cleanup(p.inspectAdminPages)
	eventually(t, "the admin port is bound", func() bool {
		if p.hasExited() {
			t.Fatal("the proxy exited at once")
		}
		address, _ := os.ReadFile(addressFile)
		p.adminURL = "http://" + string(address)
		return len(address) > 0
	})
	return p
}

// meshStatusPort returns a client of the port for readiness or for metrics.
func meshStatusPort(p *proxy, name string) *client {
	_, address, _ := strings.Cut(p.stderr.waitLine(p.t, name+" address: "), " address: ")
	return newClient(p.t, strings.TrimSpace(address), h1, nil)
}

package controlplane

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fixture is a dialer with one cluster, "xds".
type fixture struct {
	*Dialer
	t       *testing.T
	log     xdstest.Log
	store   stats.Store
	secrets []compile.Credential
	serve   message.HandlerFunc
}

func newFixture(t *testing.T, secrets ...compile.Credential) *fixture {
	f := &fixture{t: t, secrets: secrets}
	files := filewatch.New(f.log.Logger())
	f.Dialer = NewDialer(Options{Log: f.log.Logger(), Stats: f.store.Root(), Clusters: f, Files: files})
	t.Cleanup(func() {
		f.Close()
		files.Close()
	})
	return f
}

func (f *fixture) RequireStatic(s compile.Scope, name string) {
	if name != "xds" {
		s.Failf("define it", "there is no cluster named %q", name)
	}
}

func (f *fixture) Handler(string) message.Handler          { return f.serve }
func (f *fixture) Credentials(string) []compile.Credential { return f.secrets }

// compile takes a GrpcService in the protobuf text format.
func (f *fixture) compile(config string) (*Service, *compile.Resource) {
	f.t.Helper()
	cfg, resource := compiletest.Parse(f.t, new(corev3.GrpcService), config), compiletest.NewResource(f.t)
	must(support.NewChecker(support.CoreTables(), Tables()))(f.t).Check(resource.Scope(), cfg)
	return f.GRPC(resource.Scope(), cfg), resource
}

func (f *fixture) service(config string) *Service {
	f.t.Helper()
	service, resource := f.compile(config)
	compiletest.Start(f.t, resource)
	return service
}

func (f *fixture) session(service *Service) *Session {
	session := service.Session()
	f.t.Cleanup(session.Close)
	return session
}

// wantLockouts leaves out when each began.
func (f *fixture) wantLockouts(want ...string) {
	f.t.Helper()
	var got []string
	for _, line := range f.Lockouts() {
		_, text, _ := strings.Cut(line, "Z: ")
		got = append(got, text)
	}
	wantLines(f.t, got, want...)
}

func (f *fixture) wantGauges(want ...string) {
	f.t.Helper()
	var got []string
	for _, gauge := range f.store.Gauges() {
		got = append(got, fmt.Sprint(strings.TrimPrefix(gauge.Name, "control_plane."), " ", gauge.Stat.Value()))
	}
	wantLines(f.t, got, want...)
}

func wantLines(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func jwtExpiring(at int64) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, at)) + ".c2ln"
}

// clusterSecret is a credential that a test changes.
type clusterSecret struct {
	name    string
	mu      sync.Mutex
	state   compile.CredentialState
	changed chan struct{}
}

func newSecret(kind compile.CredentialKind, name string) *clusterSecret {
	return &clusterSecret{name: name, state: compile.CredentialState{Kind: kind, Held: true}, changed: make(chan struct{})}
}

func (c *clusterSecret) set(held bool, expires time.Time) *clusterSecret {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.Held, c.state.Expires, c.state.Since = held, expires, time.Now()
	close(c.changed)
	c.changed = make(chan struct{})
	return c
}

func (c *clusterSecret) rotate() { c.set(true, time.Time{}) }

func (c *clusterSecret) Name() string { return c.name }

func (c *clusterSecret) Changed() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.changed
}

func (c *clusterSecret) State() compile.CredentialState {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

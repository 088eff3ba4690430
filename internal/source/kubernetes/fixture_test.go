package kubernetes

import (
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/kubetest"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

var listAndWatch = []string{"list", "watch"}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("the error is %v, and should mention %q", err, part)
		}
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// awaitFailure waits for a failure, which must leave value, or nil, in place.
func awaitFailure(t *testing.T, feed *source.Feed, value *source.Value, part string) {
	t.Helper()
	eventually(t, "a failure mentions "+part, func() bool { return strings.Contains(fmt.Sprint(feed.Status().Err), part) })
	if now, _ := feed.Load(); now != value {
		t.Fatalf("the failure changed the value: %+v", feed.Status())
	}
}

func awaitText(t *testing.T, feed *source.Feed, want string) (value *source.Value) {
	t.Helper()
	sourcetest.Await(t, feed, want, func() (ok bool) {
		value, ok = feed.Load()
		return ok && value.Text() == want
	})
	return value
}

func awaitRoot(t *testing.T, feed *source.Feed, ca *devca.CA) (value *source.Value) {
	t.Helper()
	block, _ := pem.Decode(ca.PEM())
	sourcetest.Await(t, feed, "the CA", func() (ok bool) {
		value, ok = feed.Load()
		return ok && len(value.Roots()) == 1 && bytes.Equal(value.Roots()[0].Raw, block.Bytes)
	})
	return value
}

// newBench is in no Pod until the test fills its Directory and Env.
func newBench(t *testing.T) sourcetest.Bench {
	folder := t.TempDir()
	return sourcetest.Bench{Drivers: surroundings{folder, 2 * time.Second, new(connection.Sockets)}.drivers(), Directory: folder, Env: map[string]string{}}
}

func write[Text string | []byte](t *testing.T, folder, name string, content Text) {
	t.Helper()
	path := filepath.Join(folder, name)
	if err := os.WriteFile(path+".new", []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		t.Fatal(err)
	}
}

// fixture is a namespace, and an account in it that may do nothing yet.
type fixture struct {
	*kubetest.Namespace
	t       *testing.T
	cluster *kubetest.Cluster
	bench   sourcetest.Bench
	user    string
	// api is the field that reaches the cluster as that account.
	api string
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	cluster := kubetest.Shared(t)
	f := &fixture{Namespace: cluster.Namespace(t), t: t, cluster: cluster, bench: newBench(t)}
	f.user = f.Account("reader")
	f.api = fmt.Sprintf("api: {kubeconfig: %q}", cluster.Kubeconfig(t, f.Token("reader"), f.Name))
	return f
}

func (f *fixture) run(kind, fields string) *source.Feed {
	f.t.Helper()
	return f.bench.Start(f.t, fmt.Sprintf("%s: {%s, %s}", kind, fields, f.api))
}

func (f *fixture) putToken(text string) {
	f.t.Helper()
	f.PutSecret("billing", map[string][]byte{"token": []byte(text)})
}

// front stands between the source and the API server, to make the network's faults.
type front struct {
	*httptest.Server
	// fault, if set, is asked first, and reports whether it has dealt with the request.
	fault atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
}

func (f *fixture) behindFront() *front {
	proxy := httputil.NewSingleHostReverseProxy(must(url.Parse(f.cluster.URL))(f.t))
	proxy.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: f.cluster.CA.Pool()}, DisableKeepAlives: true}
	proxy.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	way := new(front)
	way.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fault := way.fault.Load(); fault == nil || !(*fault)(w, r) {
			proxy.ServeHTTP(w, r)
		}
	}))
	f.t.Cleanup(way.Close)
	f.bench.Env["TOKEN"] = f.Token("reader")
	f.api = fmt.Sprintf("api: {url: %q, token: {env: TOKEN}, namespace: %s}", way.URL, f.Name)
	return way
}

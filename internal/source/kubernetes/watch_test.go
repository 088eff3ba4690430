package kubernetes

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source"
)

func TestAnOutageKeepsTheValueAndMissesNothing(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	way := f.behindFront()
	f.putToken("one")
	feed := f.run("kubernetes_secret", "name: billing, key: token")
	during := func(value *source.Value, change func()) {
		way.fault.Store(new(func(w http.ResponseWriter, _ *http.Request) bool {
			w.WriteHeader(http.StatusServiceUnavailable)
			return true
		}))
		way.CloseClientConnections()
		awaitFailure(t, feed, value, "503")
		change()
		way.fault.Store(nil)
	}
	during(awaitText(t, feed, "one"), func() { f.putToken("two") })
	during(awaitText(t, feed, "two"), func() { f.Delete("Secret", "billing") })
	awaitFailure(t, feed, nil, "there is no Secret")
}

func TestAWatchThatRunsOutIsResumedWithoutAList(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	var lists, watches atomic.Int32
	f.behindFront().fault.Store(new(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.URL.Query().Has("watch") {
			watches.Add(1)
		} else {
			lists.Add(1)
		}
		return false
	}))
	f.putToken("one")
	feed := f.run("kubernetes_secret", "name: billing, key: token")
	eventually(t, "a watch has run out", func() bool { return watches.Load() >= 2 })
	f.putToken("two")
	awaitText(t, feed, "two")
	if lists.Load() != 1 {
		t.Errorf("there were %d lists", lists.Load())
	}
}

const oneSecret = `{"kind": "SecretList", "metadata": {"resourceVersion": "7"},
	"items": [{"metadata": {"name": "billing", "uid": "u", "resourceVersion": "5"}, "data": {"token": "b25l"}}]}`

// scripted runs a source against a server that does what the real one cannot be made to.
func scripted(t *testing.T, list, watch http.HandlerFunc) *source.Feed {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case r.URL.Path != "/prefix/api/v1/namespaces/default/secrets" || query.Get("fieldSelector") != "metadata.name=billing":
			t.Errorf("the request is for %s", r.URL)
		case query.Has("watch"):
			watch(w, r)
		default:
			list(w, r)
		}
	}))
	t.Cleanup(server.Close)
	bench := newBench(t)
	bench.Env["TOKEN"] = "own-token"
	return bench.Start(t, fmt.Sprintf(`kubernetes_secret: {name: billing, key: token,
  api: {url: "%s/prefix/", token: {env: TOKEN}, connection: {timeout: 2s}}}`, server.URL))
}

func say(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}

func hang(w http.ResponseWriter, r *http.Request) {
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func TestAWatchResumesFromItsBookmark(t *testing.T) {
	feed := scripted(t, say(oneSecret), func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case query.Get("resourceVersion") == "7" && query.Get("allowWatchBookmarks") == "true":
			say(`{"type": "BOOKMARK", "object": {"kind": "Secret", "metadata": {"resourceVersion": "9"}}}`)(w, r)
			w.(http.Flusher).Flush()
			time.Sleep(steadyWatch)
		case query.Get("resourceVersion") == "9":
			say(`{"type": "MODIFIED", "object": {"kind": "Secret", "metadata": {"name": "billing", "uid": "u", "resourceVersion": "10"}, "data": {"token": "dHdv"}}}`)(w, r)
			hang(w, r)
		}
	})
	awaitText(t, feed, "two")
}

func TestAWatchThatIsTooOldIsNoFailure(t *testing.T) {
	const tooOld = `{"kind": "Status", "code": 410, "reason": "Expired", "message": "too old resource version: 7 (9)"}`
	var watches atomic.Int32
	relisted := make(chan struct{})
	feed := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if watches.Load() == 2 {
			say(strings.NewReplacer("b25l", "dHdv", `"5"`, `"6"`).Replace(oneSecret))(w, r)
		} else {
			say(oneSecret)(w, r)
		}
	}, func(w http.ResponseWriter, r *http.Request) {
		switch watches.Add(1) {
		case 1:
			say(`{"type": "ERROR", "object": `+tooOld+`}`)(w, r)
		case 2:
			http.Error(w, tooOld, http.StatusGone)
		case 3:
			// Left unanswered, since a watch that opens ends any failure.
			close(relisted)
			<-r.Context().Done()
		}
	})
	awaitText(t, feed, "two")
	<-relisted
	if err := feed.Status().Err; err != nil && strings.Contains(err.Error(), "410") {
		t.Errorf("it counted as one: %v", err)
	}
}

func TestASilentWatchIsReplaced(t *testing.T) {
	var lists atomic.Int32
	feed := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if lists.Add(1) == 1 {
			say(oneSecret)(w, r)
		} else {
			say(strings.NewReplacer("b25l", "dHdv", `"5"`, `"6"`).Replace(oneSecret))(w, r)
		}
	}, hang)
	awaitText(t, feed, "two")
}

func TestRetryAfterIsHonoured(t *testing.T) {
	var refused atomic.Pointer[time.Time]
	feed := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if refused.CompareAndSwap(nil, new(time.Now())) {
			w.Header().Set("Retry-After", "2")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		if waited := time.Since(*refused.Load()); waited < 2*time.Second {
			t.Errorf("it asked again after %v", waited)
		}
		say(oneSecret)(w, r)
	}, hang)
	awaitText(t, feed, "one")
}

func TestAStrangeReplyWithdrawsNothingAndLeaksNothing(t *testing.T) {
	var reply atomic.Pointer[http.HandlerFunc]
	reply.Store(new(say(oneSecret)))
	feed := scripted(t, func(w http.ResponseWriter, r *http.Request) { (*reply.Load())(w, r) }, say("<html>"))
	value := awaitText(t, feed, "one")
	awaitFailure(t, feed, value, "something else than events")
	reply.Store(new(say("{}")))
	awaitFailure(t, feed, value, "is not a SecretList")
	reply.Store(new(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusNotFound)
		say(`{"kind": "Status", "message": "no\nroute for `+r.Header.Get("Authorization")+`"}`)(w, r)
	})))
	awaitFailure(t, feed, value, "404 (no route for Bearer [redacted])")
}

func TestSourcesWithTheSameCredentialsShareASocket(t *testing.T) {
	t.Parallel()
	var watchers sync.Map
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !r.URL.Query().Has("watch") {
			say(oneSecret)(w, r)
			return
		}
		watchers.Store(strings.Split(r.URL.Path, "/")[4], r.RemoteAddr)
		hang(w, r)
	}))
	server.EnableHTTP2, server.Config.ErrorLog = true, slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	server.StartTLS()
	t.Cleanup(server.Close)
	bench, leaf := newBench(t), must(must(devca.New("ca"))(t).Issue(devca.Subject{}))(t)
	bench.Env["CA"] = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	bench.Env["CLIENT"] = string(leaf.CertPEM) + string(leaf.KeyPEM)
	socketOf := func(namespace, settings string) string {
		bench.Start(t, fmt.Sprintf("kubernetes_secret: {name: %s/billing, key: token, api: {url: %q, connection: {ca: {env: CA}, %s}}}",
			namespace, server.URL, settings))
		eventually(t, "it watches", func() bool { _, ok := watchers.Load(namespace); return ok })
		address, _ := watchers.Load(namespace)
		return address.(string)
	}
	a, b, other := socketOf("a", ""), socketOf("b", ""), socketOf("c", "client_certificate: {certificate: {cert: {env: CLIENT}}}")
	if a != b || other == a {
		t.Errorf("two alike watch from %s and %s, and one with a certificate from %s", a, b, other)
	}
}

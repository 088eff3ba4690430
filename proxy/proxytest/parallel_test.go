package proxytest_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/proxy/proxytest"
)

const (
	crowdSize = 100
	// Only these follow a file, and so have a use for inotify, of which a user has 128 by default.
	crowdFollowingFiles = 10
	// An admin port and a listener, both ends of a stream and of a pooled connection, and some to spare.
	descriptorsEach = 10
)

func TestAHundredProxiesShareAProcess(t *testing.T) {
	// The runtime keeps the descriptors of its poller, which it opens on first use.
	t.Run("one alone", func(t *testing.T) { proxytest.Start(t, static(saying("hello"))).WaitReady() })
	before, goroutines := countDescriptors(), goleak.IgnoreCurrent()

	t.Run("together", func(t *testing.T) {
		peak := runCrowd(t)
		if got := peak.all - before.all; got > crowdSize*descriptorsEach {
			t.Errorf("%d proxies and their peers hold %d descriptors", crowdSize, got)
		}
		if got := peak.inotify - before.inotify; got > crowdFollowingFiles {
			t.Errorf("%d proxies follow files, but there are %d inotify instances", crowdFollowingFiles, got)
		}
	})

	goleak.VerifyNone(t, goroutines)
	if after := countDescriptors(); after.all > before.all {
		t.Errorf("%d descriptors were left open", after.all-before.all)
	}
}

// runCrowd takes every proxy through two versions, and counts descriptors while all are serving.
func runCrowd(t *testing.T) (peak descriptors) {
	plane := startControlPlane(t)
	push := func(version string) {
		backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, version) }))
		t.Cleanup(backend.Close)
		plane.set(t, version, clusterResource("up", backend.Listener.Addr().(*net.TCPAddr).Port),
			listenerResource(oneRoute("{match: {prefix: /}, route: {cluster: up}}")+", server_name: "+version))
	}
	tokenFile := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(tokenFile, []byte("token"), 0o600); err != nil {
		t.Fatal(err)
	}

	// t.Parallel would run only a few at a time.
	var tests, serving sync.WaitGroup
	defer tests.Wait()
	serving.Add(crowdSize)
	for i := range crowdSize {
		bootstrap := plane.bootstrap([]string{"GRPC", "DELTA_GRPC"}[i%2])
		if i < crowdFollowingFiles {
			bootstrap += fmt.Sprintf("  secrets: [{name: token, generic_secret: {secret: {filename: %q}}}]", tokenFile)
		}
		tests.Go(func() {
			// A subtest that fails, or that -run leaves out, must not hold up the rest.
			arrive := sync.OnceFunc(serving.Done)
			defer arrive()
			t.Run(strconv.Itoa(i), func(t *testing.T) {
				p := proxytest.Start(t, bootstrap)
				p.Timeout = 2 * time.Minute
				wantServing(t, p, "one")
				arrive()
				wantServing(t, p, "two")
			})
		})
	}
	push("one")
	serving.Wait()
	peak = countDescriptors()
	push("two")
	return peak
}

func wantServing(t *testing.T, p *proxytest.Proxy, version string) {
	t.Helper()
	for _, typeURL := range []string{resource.ClusterType, resource.ListenerType} {
		if err := p.WaitForVersion(typeURL, version); err != nil {
			t.Fatal(err)
		}
	}
	wantBody(t, p.URL("in"), version)
}

type descriptors struct{ all, inotify int }

// countDescriptors finds none on a system without /proc.
func countDescriptors() (count descriptors) {
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		target, err := os.Readlink(link)
		if err != nil {
			continue
		}
		count.all++
		if strings.Contains(target, "inotify") {
			count.inotify++
		}
	}
	return count
}

// Package proxytest runs Sendling inside a Go test, where the test would otherwise need
// an Envoy binary or a container.
//
//	p := proxytest.Start(t, bootstrapYAML)
//	// ... have the control plane send version "1" ...
//	if err := p.WaitForVersion(resource.ListenerType, "1"); err != nil {
//		t.Fatal(err) // the NACK
//	}
//	resp, err := http.Get(p.URL("ingress") + "/hello")
//
// Proxies share nothing, so tests that use them can run in parallel. Like [testing.T.Fatal],
// the methods of a [Proxy] belong in the test's own goroutine.
package proxytest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/proxy"
)

const (
	defaultTimeout = 30 * time.Second
	pollInterval   = 5 * time.Millisecond
)

// Proxy is a proxy that runs until its test ends.
type Proxy struct {
	// Timeout bounds each wait, and starts as 30 seconds. A wait that uses it up
	// fails the test, and says what the proxy itself is waiting for.
	Timeout time.Duration

	t       testing.TB
	running *proxy.Proxy
}

// Start runs a proxy on an Envoy bootstrap in YAML or JSON, and fails the test if the
// bootstrap is refused. It does not wait for the control plane.
//
// Every listener, discovered ones too, gets a free loopback port whatever address it asks
// for. So does the admin port, which is there even if the bootstrap has none. The proxy's
// log, and access logs for standard output and error, go to t unless opts say otherwise.
func Start(t testing.TB, yaml string, opts ...proxy.Option) *Proxy {
	t.Helper()
	bootstrap, err := config.Read(config.Source{YAML: yaml})
	if err != nil {
		t.Fatalf("proxytest: the bootstrap cannot be read:\n%v", err)
	}
	ensureAdminPort(bootstrap.Proto())

	output := newTestLog(t)
	opts = append([]proxy.Option{
		proxy.WithFreePorts(),
		proxy.WithLogger(slog.New(logging.NewHandler(output, slog.LevelInfo))),
		proxy.WithOutput(output, output),
	}, opts...)
	// Not t.Context, which would end the proxy before cleanups that may still use it.
	running, err := proxy.Start(context.Background(), bootstrap, opts...)
	if err != nil {
		t.Fatalf("proxytest: the bootstrap is refused:\n%v", err)
	}
	t.Cleanup(running.Close)
	return &Proxy{Timeout: defaultTimeout, t: t, running: running}
}

func ensureAdminPort(cfg *bootstrapv3.Bootstrap) {
	if cfg.Admin == nil {
		cfg.Admin = &bootstrapv3.Admin{}
	}
	if cfg.Admin.GetAddress() == nil {
		cfg.Admin.Address = protopart.SocketAddress("127.0.0.1", 0)
	}
}

// WaitReady waits until the listeners accept connections, as /ready on the admin port tells.
func (p *Proxy) WaitReady() {
	p.t.Helper()
	select {
	case <-p.running.Ready():
	case <-time.After(p.Timeout):
		p.giveUp("the proxy is not ready")
	}
}

// WaitForVersion waits until a version of one xDS type is serving: accepted, and done
// warming. If the proxy rejects that version, it returns the error that the NACK carried.
func (p *Proxy) WaitForVersion(typeURL, version string) error {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), p.Timeout)
	defer cancel()
	err := p.running.WaitForVersion(ctx, typeURL, version)
	if errors.Is(err, context.DeadlineExceeded) {
		p.giveUp(fmt.Sprintf("version %q of %s is not serving (%v)", version, typeURL, err))
	}
	return err
}

// Addr returns the host:port of the named listener, and waits for one that has yet to be discovered.
func (p *Proxy) Addr(listener string) string {
	p.t.Helper()
	var addr net.Addr
	if !p.poll(func() bool { addr = p.running.ListenerAddr(listener); return addr != nil }) {
		p.giveUp(fmt.Sprintf("there is no listener %q", listener))
	}
	return addr.String()
}

// URL is [Proxy.Addr] with http:// before it.
func (p *Proxy) URL(listener string) string {
	p.t.Helper()
	return "http://" + p.Addr(listener)
}

// AdminAddr returns the host:port of the admin port.
func (p *Proxy) AdminAddr() string { return p.running.AdminAddr().String() }

// Stat returns a counter or gauge by its name in /stats. It fails the test if there is
// none, so that a misspelt name does not pass for a zero.
func (p *Proxy) Stat(name string) int64 {
	p.t.Helper()
	value, ok := p.running.Stat(name)
	if !ok {
		p.t.Fatalf("proxytest: there is no statistic %q; /stats on the admin port lists them", name)
	}
	return value
}

// WaitForStat waits until a counter or gauge has a value. Use it for what the proxy
// counts at the end of a request, which can be after the client has its response.
func (p *Proxy) WaitForStat(name string, want int64) {
	p.t.Helper()
	var value int64
	var exists bool
	switch {
	case p.poll(func() bool { value, exists = p.running.Stat(name); return exists && value == want }):
	case exists:
		p.giveUp(fmt.Sprintf("%s is %d, not %d", name, value, want))
	default:
		p.giveUp(fmt.Sprintf("there is no statistic %q", name))
	}
}

func (p *Proxy) poll(holds func() bool) bool {
	for deadline := time.Now().Add(p.Timeout); !holds(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func (p *Proxy) giveUp(what string) {
	p.t.Helper()
	if waiting := p.waitingFor(); waiting != "" {
		what += "\nThe proxy is waiting for:\n" + waiting
	}
	p.t.Fatalf("proxytest: after %v, %s", p.Timeout, what)
}

// waitingFor returns nothing if the admin port does not answer, since it only adds to a failure.
func (p *Proxy) waitingFor() string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: defaultTimeout}
	resp, err := client.Get("http://" + p.AdminAddr() + "/ready/waiting")
	if err != nil {
		return ""
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return strings.TrimSpace(string(body))
}

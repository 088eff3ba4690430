package router_test

import (
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filters/http/router"
	"github.com/sendling/sendling/internal/filters/http/upstreamcodec"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type step = message.HandlerFunc

// fakeCluster is the cluster "c", or its mirror "m". It plays its script a step an attempt, and repeats the last.
type fakeCluster struct {
	extension.Cluster
	script      []step
	attempts    int
	options     extension.SendOptions
	breakerOpen bool
	reserved    int
	removed     bool

	mu     sync.Mutex
	events []string
}

func (*fakeCluster) Name() string { return "c" }

func (c *fakeCluster) Send(req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	c.mu.Lock()
	c.options = opts
	c.attempts++
	next := c.script[min(c.attempts, len(c.script))-1]
	c.mu.Unlock()
	return next(req)
}

func (c *fakeCluster) ReserveRetry(bool) (func(), bool) {
	if c.breakerOpen {
		return nil, false
	}
	c.reserved++
	return func() { c.reserved-- }, true
}

func (c *fakeCluster) Count(event extension.RouterEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events = append(c.events, strings.TrimPrefix(string(event), "upstream_rq_"))
}

func (*fakeCluster) CountFailure(int) {}

type fakeClusters struct {
	extension.Clusters
	only, mirror *fakeCluster
}

func (c fakeClusters) Get(name string) (extension.Cluster, bool) {
	if name == "m" {
		return c.mirror, true
	}
	return c.only, name == "c" && !c.only.removed
}

// config holds fields in the protobuf text format. The one route forwards to "c" unless route is set.
type config struct{ router, host, route, action string }

type fixture struct {
	*fakeCluster
	mirror fakeCluster
	t      *testing.T
	table  *route.Table
	chain  message.Handler
	stats  stats.Store
}

func newFixture(t *testing.T, cfg config, script ...step) *fixture {
	t.Helper()
	if cfg.route == "" {
		cfg.route = `route { cluster: "c" ` + cfg.action + ` }`
	}
	routes := compiletest.Parse(t, &routev3.RouteConfiguration{}, fmt.Sprintf(
		`virtual_hosts { name: "v" domains: "*.test" %s routes { match { prefix: "/" } %s } }`, cfg.host, cfg.route))
	filter := compiletest.Parse(t, &hcmv3.HttpFilter{},
		`name: "router" typed_config { [type.googleapis.com/envoy.extensions.filters.http.router.v3.Router] { `+cfg.router+` } }`)

	f := &fixture{fakeCluster: &fakeCluster{script: script}, t: t}
	resource, registry := compiletest.NewResource(t), extension.NewRegistry(router.Extension(), upstreamcodec.Extension())
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), route.Tables(), registry.Tables())
	if err != nil {
		t.Fatal(err)
	}
	checker.Check(resource.Scope(), routes)
	checker.Check(resource.Scope(), filter)
	services := &extension.Services{Registry: registry, Clusters: fakeClusters{only: f.fakeCluster, mirror: &f.mirror}}
	services.Panics = panics.NewReporter(slog.New(slog.DiscardHandler), f.stats.Root().Counter("panics").Inc)
	ctx := extension.Context{Scope: resource.Scope(), Services: services, Stats: f.stats.Root()}
	f.table = route.Compile(ctx, routes, route.Options{})
	f.chain = registry.CompileHTTPChain(ctx, []*hcmv3.HttpFilter{filter})
	compiletest.Start(t, resource)
	return f
}

// request takes headers as "name: value".
func (f *fixture) request(headers ...string) *message.Request {
	req := message.NewRequest(f.t.Context(), "POST", "example.test", "/path")
	req.Info.BufferLimit = 1 << 20
	addHeaders(&req.Header, headers)
	return req
}

// outcome is what the connection manager is left with.
type outcome struct {
	status               int
	body, flags, details string
	err                  error
	elapsed              time.Duration
}

// do routes req and reads its response to the end.
func (f *fixture) do(req *message.Request) (got outcome, headers []string) {
	start := time.Now()
	req.Info.Route = f.table.Match(req)
	resp, err := f.chain.RoundTrip(req)
	if err == nil {
		var body []byte
		body, err = message.ReadAll(resp.Body, 1<<20)
		got.status, got.body, headers = resp.Status, string(body), lines(&resp.Header)
		resp.Close()
	}
	got.flags, got.details, got.err, got.elapsed = req.Info.Flags.String(), req.Info.Details, err, time.Since(start)
	if f.reserved != 0 {
		f.t.Errorf("%d retries are still reserved", f.reserved)
	}
	return got, headers
}

func (f *fixture) wantEvents(want string) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if got := strings.Join(f.events, " "); got != want {
		f.t.Errorf("events = %q, want %q", got, want)
	}
}

func addHeaders(header *message.Header, lines []string) {
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ": ")
		header.Add(name, value)
	}
}

func lines(header *message.Header) (all []string) {
	for _, f := range header.Fields() {
		all = append(all, f.Name+": "+f.Value)
	}
	return all
}

func answer(status int, headers ...string) step {
	return func(*message.Request) (*message.Response, error) {
		resp := message.NewResponse(status)
		addHeaders(&resp.Header, headers)
		return resp, nil
	}
}

func fail(err error) step {
	return func(*message.Request) (*message.Response, error) { return nil, err }
}

func reset(reason message.ResetReason, sent bool) step {
	return fail(&message.UpstreamError{Reason: reason, Sent: sent})
}

// wait returns early, with the cause, if req is cancelled.
func wait(req *message.Request, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-req.Context().Done():
	}
	return req.Err()
}

func after(d time.Duration, next step) step {
	return func(req *message.Request) (*message.Response, error) {
		if err := wait(req, d); err != nil {
			return nil, err
		}
		return next(req)
	}
}

var slow = after(time.Hour, answer(200))

// record notes each attempt's headers.
func record(seen *[][]string, next step) step {
	return func(req *message.Request) (*message.Response, error) {
		*seen = append(*seen, lines(&req.Header))
		return next(req)
	}
}

// drain reads the request's body before it goes on.
func drain(next step) step {
	return func(req *message.Request) (*message.Response, error) {
		if _, err := message.ReadAll(req.Body, 1<<20); err != nil {
			return nil, err
		}
		return next(req)
	}
}

// echo answers with the request's body and trailers.
func echo(req *message.Request) (*message.Response, error) {
	body, err := message.ReadAll(req.Body, 1<<20)
	if err != nil {
		return nil, err
	}
	resp := message.NewResponse(200)
	resp.Body = message.BytesBody(body)
	if trailer := req.Body.Trailer(); trailer != nil {
		resp.Header = trailer.Clone()
	}
	return resp, nil
}

// dribble answers at once, and sends the bytes of text at intervals.
func dribble(text string, interval time.Duration) step {
	return func(req *message.Request) (*message.Response, error) {
		resp := message.NewResponse(200)
		resp.Body = newSlowBody(req, text, interval)
		return resp, nil
	}
}

// slowBody yields a byte at each interval. Like a codec, it reuses the chunk that it lends.
type slowBody struct {
	owner    *message.Request
	text     string
	interval time.Duration
	end      error
	trailer  *message.Header
	chunk    [1]byte
	closes   int
}

func newSlowBody(owner *message.Request, text string, interval time.Duration) *slowBody {
	return &slowBody{owner: owner, text: text, interval: interval, end: io.EOF}
}

func (b *slowBody) Next() ([]byte, error) {
	if b.text == "" {
		return nil, b.end
	}
	if err := wait(b.owner, b.interval); err != nil {
		return nil, err
	}
	b.chunk[0], b.text = b.text[0], b.text[1:]
	return b.chunk[:], nil
}

func (b *slowBody) Ready() bool              { return b.text == "" }
func (b *slowBody) Trailer() *message.Header { return b.trailer }
func (b *slowBody) Close()                   { b.closes++ }

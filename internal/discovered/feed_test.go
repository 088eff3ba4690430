package discovered

import (
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"weak"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// rig is a set whose feeds follow a file that never changes, so that a test can deliver updates itself.
type rig struct {
	*Set
	t        *testing.T
	services *extension.Services
	source   *corev3.ConfigSource
}

func newRig(t *testing.T, resourceYAML string) *rig {
	path := filepath.Join(t.TempDir(), "resources.yaml")
	if err := os.WriteFile(path, []byte("resources: ["+resourceYAML+"]"), 0o600); err != nil {
		t.Fatal(err)
	}
	checker, err := support.NewChecker(support.CoreTables(), route.Tables())
	if err != nil {
		t.Fatal(err)
	}
	log, root := slog.New(slog.DiscardHandler), new(stats.Store).Root()
	files := filewatch.New(log)
	r := &rig{Set: NewSet(), t: t, source: &corev3.ConfigSource{ConfigSourceSpecifier: &corev3.ConfigSource_Path{Path: path}}}
	r.services = &extension.Services{
		Env: compile.Env{Log: log}, Checker: checker, RootStats: root,
		Discovery: xds.NewClient(xds.Options{Log: log, Stats: root, Files: files}),
	}
	if err := r.services.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		r.Close()
		r.services.Discovery.Close()
		files.Close()
	})
	return r
}

// addUser admits a resource that stands for a listener.
func (r *rig) addUser(build func(extension.Context)) (release func()) {
	var resource *compile.Resource
	var err error
	r.services.Discovery.Update(func() { resource, err = r.services.Admit("listener", "in", &wrapperspb.BoolValue{}, build) })
	if err != nil {
		r.t.Fatal(err)
	}
	release = func() { r.services.Discovery.Update(resource.Release) }
	r.t.Cleanup(release)
	return release
}

func (r *rig) deliver(c xds.Consumer, msg proto.Message) {
	r.services.Discovery.Update(func() {
		if err := c.Apply(xds.Update{Changed: []xds.Resource{{Message: msg}}}); err != nil {
			r.t.Error(err)
		}
	})
}

func TestRoutesLastAsLongAsTheyAreUsed(t *testing.T) {
	r := newRig(t, `{"@type": type.googleapis.com/envoy.config.route.v3.RouteConfiguration, name: r}`)
	var sources []extension.RouteSource
	use := func(ctx extension.Context) {
		sources = append(sources, r.Routes(ctx, &hcmv3.Rds{RouteConfigName: "r", ConfigSource: r.source}))
	}
	releaseFirst, releaseSecond := r.addUser(use), r.addUser(use)
	if sources[0] != sources[1] {
		t.Fatal("two users of one route configuration do not share it")
	}
	f := sources[0].(*routeFeed)
	replaced := weak.Make(f.serving.Load())
	releaseFirst()
	r.deliver(f, &routev3.RouteConfiguration{Name: "r", InternalOnlyHeaders: []string{"x-new"}})
	if runtime.GC(); replaced.Value() != nil {
		t.Error("the replaced table is still held")
	}
	if len(f.For(nil).InternalOnlyHeaders()) != 1 || len(r.RoutesDump().GetDynamicRouteConfigs()) != 1 {
		t.Error("the second user lost its routes with the first")
	}
	if releaseSecond(); len(r.routes)+len(r.RoutesDump().GetDynamicRouteConfigs()) != 0 {
		t.Error("the routes outlive their last user")
	}
}

// probe stands for a filter.
type probe struct {
	text     string
	released atomic.Bool
}

// newProbeSlot has the filter "first" in service. compiled sees each version.
func newProbeSlot(t *testing.T, compiled func(extension.Context, *probe)) (s *slot[*probe], push func(text string)) {
	r := newRig(t, `{"@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig, name: f,
  typed_config: {"@type": type.googleapis.com/google.protobuf.StringValue, value: first}}`)
	r.addUser(func(ctx extension.Context) {
		ctx.FilterName = "f"
		s = newSlot(r.Set, ctx, make(map[feedKey]*filterFeed[*probe]), extension.Slot[*probe]{
			Config: &corev3.ExtensionConfigSource{ConfigSource: r.source}, Refusals: map[string]string{"google.protobuf.StringValue": ""},
			Compile: func(ctx extension.Context, packed *anypb.Any) *probe {
				p := &probe{text: unpack(packed, &wrapperspb.StringValue{}).GetValue()}
				ctx.OnRelease(func() { p.released.Store(true) })
				compiled(ctx, p)
				return p
			},
		})
	})
	return s, func(text string) {
		r.deliver(s.feed, &corev3.TypedExtensionConfig{Name: "f", TypedConfig: pack(wrapperspb.String(text))})
	}
}

func TestFilterIsNotReleasedWhileItRuns(t *testing.T) {
	var versions []*probe
	t.Run("swaps", func(t *testing.T) {
		s, push := newProbeSlot(t, func(_ extension.Context, p *probe) { versions = append(versions, p) })
		var requests sync.WaitGroup
		for range 4 {
			requests.Go(func() {
				for range 500 {
					if !s.use(func(p *probe) {
						if runtime.Gosched(); p.released.Load() {
							t.Errorf("version %s was released under a request", p.text)
						}
					}) {
						t.Error("a request found no filter")
					}
				}
			})
		}
		for i := range 200 {
			push(strconv.Itoa(i))
			runtime.Gosched()
		}
		requests.Wait()
	})
	for _, p := range versions {
		if !p.released.Load() {
			t.Errorf("version %s outlives its last slot", p.text)
		}
	}
}

func TestGoingBackDropsAWarmingFilter(t *testing.T) {
	var cold *probe
	s, push := newProbeSlot(t, func(ctx extension.Context, p *probe) {
		if p.text == "cold" {
			cold = p
			ctx.Await(warmup.NewGate("a secret"))
		}
	})
	for _, text := range []string{"cold", "first"} {
		push(text)
		var serving string
		if s.use(func(p *probe) { serving = p.text }); serving != "first" || cold.released.Load() != (text == "first") {
			t.Errorf("after %q: %q serves, and the cold version is released: %t", text, serving, cold.released.Load())
		}
	}
}

package staging

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

type config = *corev3.TypedExtensionConfig

// rig is a kind whose resources are known by a label: "bad…" is refused, and "cold…" warms
// until its gate is opened.
type rig struct {
	t        *testing.T
	services *extension.Services
	set      *Set[config, string]
	gates    map[string]*warmup.Gate
	events   []string
}

func run(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		log, root := slog.New(slog.DiscardHandler), new(stats.Store).Root()
		checker, err := support.NewChecker(support.CoreTables())
		if err != nil {
			t.Fatal(err)
		}
		r := &rig{t: t, gates: make(map[string]*warmup.Gate), services: &extension.Services{
			Env: compile.Env{Log: log}, Checker: checker, RootStats: root, Discovery: xds.NewClient(xds.Options{Log: log, Stats: root}),
		}}
		defer r.services.Discovery.Close()
		if err := r.services.Start(); err != nil {
			t.Fatal(err)
		}
		counter := root.Counter("any")
		r.set = NewSet[config, string]("thing", r, r.services, Stats{counter, counter, counter, counter, counter, root.Gauge("active"), root.Gauge("warming")})
		defer r.set.Close()
		test(r)
	})
}

func (r *rig) Compile(ctx extension.Context, _ string, cfg config) string {
	label := cfg.GetName()
	if strings.HasPrefix(label, "bad") {
		ctx.Field("name").Fail("it is bad", "mend it")
	}
	if strings.HasPrefix(label, "cold") {
		r.gates[label] = warmup.NewGate(label)
		ctx.Await(r.gates[label])
	}
	ctx.OnRelease(func() { r.events = append(r.events, "release "+label) })
	return label
}

func (*rig) Accepted(string, *Version[config, string]) {}
func (r *rig) Activate(v *Version[config, string])     { r.events = append(r.events, "serve "+v.Compiled) }
func (r *rig) Removed(name string)                     { r.events = append(r.events, "remove "+name) }
func (r *rig) Warming(warming bool)                    { r.events = append(r.events, fmt.Sprint("warming ", warming)) }

func labelled(label string) config {
	return &corev3.TypedExtensionConfig{Name: label, TypedConfig: compile.Pack(&structpb.Struct{})}
}

// push takes "name=label" for a change, and a bare name for a removal.
func (r *rig) push(changes ...string) (err error) {
	var update xds.Update
	for _, change := range changes {
		if name, label, ok := strings.Cut(change, "="); ok {
			update.Changed = append(update.Changed, xds.Resource{Name: name, Message: labelled(label)})
		} else {
			update.Removed = append(update.Removed, name)
		}
	}
	r.services.Discovery.Update(func() { err = r.set.Apply(update) })
	return err
}

func (r *rig) step(changes string, want ...string) {
	r.t.Helper()
	if err := r.push(strings.Fields(changes)...); err != nil {
		r.t.Errorf("%s: %v", changes, err)
	}
	r.want(want...)
}

func (r *rig) want(events ...string) {
	r.t.Helper()
	synctest.Wait()
	if !slices.Equal(r.events, events) {
		r.t.Errorf("events = %q, want %q", r.events, events)
	}
	r.events = nil
}

func TestAVersionServesUntilItsSuccessorIsWarm(t *testing.T) {
	run(t, func(r *rig) {
		r.step("a=one", "serve one")
		r.step("a=one")
		r.step("a=cold1", "warming true")
		r.step("a=cold1")
		r.step("a=cold2", "release cold1")
		r.gates["cold1"].Open()
		r.want()
		r.gates["cold2"].GiveUp()
		r.want("serve cold2", "release one", "warming false")
	})
}

func TestGoingBackToTheActiveVersionDiscardsTheWarmingOne(t *testing.T) {
	run(t, func(r *rig) {
		r.step("a=one", "serve one")
		r.step("a=cold", "warming true")
		r.step("a=one", "release cold", "warming false")
	})
}

func TestWhatIsRemovedGoesAfterWhatIsAdded(t *testing.T) {
	run(t, func(r *rig) {
		r.step("a=one", "serve one")
		r.step("a b=two unknown", "serve two", "remove a", "release one")
	})
}

func TestRefusalIsPerResource(t *testing.T) {
	run(t, func(r *rig) {
		r.set.AddStatic("", "fixed", labelled("static"))
		r.step("a=one fixed", "serve static", "serve one")
		err := r.push("a=bad", "b=two", "fixed=three")
		r.want("release bad", "serve two")
		for _, want := range []string{`Error adding/updating thing(s) a: thing "a": name: it is bad; mend it`, "fixed: the bootstrap defines this name"} {
			if !strings.Contains(fmt.Sprint(err), want) {
				r.t.Errorf("error = %v, want %q in it", err, want)
			}
		}
		if e := r.set.Entry("a"); e.Active.Compiled != "one" || e.Failure == nil {
			r.t.Errorf("entry = %+v", e)
		}
	})
}

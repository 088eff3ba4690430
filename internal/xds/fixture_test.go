package xds_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	sotwAPI  = `api_type: GRPC grpc_services {envoy_grpc {cluster_name: "cp"}}`
	deltaAPI = `api_type: DELTA_GRPC grpc_services {envoy_grpc {cluster_name: "cp"}}`
	restAPI  = `api_type: REST cluster_names: "cp" refresh_delay {nanos: 10000000} request_timeout {seconds: 60}`
	ads      = `ads {}`
)

func own(api string) string { return "api_config_source {" + api + "}" }

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// rig is a client that has started, with the cluster "cp".
type rig struct {
	*xds.Client
	t     tester
	stats stats.Store
	log   xdstest.Log
	env   compile.Env
}

// newRig takes the ads_config, which may be empty.
func newRig(t tester, cp message.Handler, adsConfig string) *rig {
	r := &rig{t: t}
	log, root := r.log.Logger(), r.stats.Root()
	r.env = compile.Env{Log: log, LookupEnv: func(string) (string, bool) { return "k3y\n", true }}
	files := filewatch.New(log)
	calls := controlplane.NewDialer(controlplane.Options{Log: log, Stats: root, Clusters: xdstest.Clusters{"cp": cp}, Files: files})
	r.Client = xds.NewClient(xds.Options{Log: log, Node: &corev3.Node{Id: "n", Cluster: "c"}, Stats: root, Files: files, Calls: calls})
	t.Cleanup(func() {
		r.Close()
		calls.Close()
		files.Close()
	})
	if adsConfig != "" {
		resource := compile.NewResource(r.env, "")
		r.UseADS(resource.Scope(), parse(t, new(corev3.ApiConfigSource), adsConfig))
		r.start(resource)
	}
	r.Start()
	return r
}

func parse[M proto.Message](t tester, msg M, text string) M {
	t.Helper()
	must(t, prototext.Unmarshal([]byte(text), msg))
	return msg
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func pack(t tester, msg proto.Message) *anypb.Any {
	packed, err := anypb.New(msg)
	must(t, err)
	return packed
}

func (r *rig) start(resource *compile.Resource) {
	r.t.Helper()
	if problems := resource.Problems(); len(problems) > 0 {
		r.t.Fatalf("configuration was refused: %v", problems)
	}
	must(r.t, resource.Start())
}

// watch subscribes a new consumer.
func (r *rig) watch(source string, kind xds.Type, names ...string) (c *consumer) {
	r.Update(func() { c = r.watchLocked(source, xds.Watch{Type: kind, Names: names}) })
	return c
}

func (r *rig) watchLocked(source string, watch xds.Watch) *consumer {
	c := r.prepare(source, watch)
	r.start(c.resource)
	return c
}

func (r *rig) prepare(source string, watch xds.Watch) *consumer {
	c := &consumer{rig: r, resource: compile.NewResource(r.env, ""), held: make(map[string]proto.Message)}
	watch.Consumer, watch.Stats = c, c.stats.Root()
	if src := r.Compile(c.resource.Scope(), parse(r.t, new(corev3.ConfigSource), source)); src != nil {
		c.Subscription = src.Subscribe(c.resource.Scope(), watch)
	}
	return c
}

func (r *rig) connectedState() int64 {
	return r.stats.Root().Gauge("control_plane.connected_state").Value()
}

func layer(name string) proto.Message { return &runtimev3.Runtime{Name: name} }

// cluster returns one that a consumer rejects if its content is "bad".
func cluster(name, content string) *clusterv3.Cluster {
	return &clusterv3.Cluster{Name: name, AltStatName: content}
}

// consumer applies the good part of an update, and records what it is told.
type consumer struct {
	*xds.Subscription
	rig      *rig
	resource *compile.Resource
	stats    stats.Store

	mu     sync.Mutex
	events []string
	held   map[string]proto.Message
	// then runs inside each Apply.
	then func()
}

func (c *consumer) release() { c.rig.Update(c.resource.Release) }

func (c *consumer) record(event ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events = append(c.events, strings.TrimSpace(fmt.Sprintln(event...)))
}

func (c *consumer) Apply(update xds.Update) (err error) {
	if update.Version == "bad" {
		return errors.New("x" + strings.Repeat("é", 4096))
	}
	if c.then != nil {
		c.then()
	}
	for _, resource := range update.Changed {
		if cluster, ok := resource.Message.(*clusterv3.Cluster); ok && cluster.GetAltStatName() == "bad" {
			err = fmt.Errorf("cluster %q will not do", resource.Name)
			continue
		}
		c.record("apply", update.Version, resource.Name)
		c.set(resource.Name, resource.Message)
	}
	for _, name := range update.Removed {
		c.record(map[bool]string{false: "removed", true: "expired"}[update.Expired], name)
		c.set(name, nil)
	}
	return err
}

func (c *consumer) set(name string, msg proto.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held[name] = msg; msg == nil {
		delete(c.held, name)
	}
}

func (c *consumer) Rejected(version string, _ error) { c.record("rejected", version) }
func (c *consumer) Stalled(error)                    { c.record("stalled") }

// state lists what is held, with the content of clusters, as in "a=1 b=2".
func (c *consumer) state() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	list := slices.Sorted(maps.Keys(c.held))
	for i, name := range list {
		if cluster, ok := c.held[name].(*clusterv3.Cluster); ok {
			list[i] += "=" + cluster.GetAltStatName()
		}
	}
	return strings.Join(list, " ")
}

func (c *consumer) await(t *testing.T, state string) {
	t.Helper()
	xdstest.Eventually(t, fmt.Sprintf("state %q", state), func() bool { return c.state() == state })
}

// expect checks the events since it was last called.
func (c *consumer) expect(want ...string) {
	c.rig.t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(c.events, want) {
		c.rig.t.Errorf("events = %q, want %q", c.events, want)
	}
	c.events = nil
}

func (c *consumer) wantCounts(want map[string]uint64) {
	c.rig.t.Helper()
	synctest.Wait()
	for name, n := range want {
		if got := c.stats.Root().Counter(name).Value(); got != n {
			c.rig.t.Errorf("%s = %d, want %d", name, got, n)
		}
	}
}

package xds_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// model is a server of clusters that sends as little as the protocol allows, and ignores
// a stale nonce. Messages stay on their way until the test lets them arrive.
type model struct {
	*peer
	isDelta bool
	truth   map[string]string

	// The rest belongs to one stream.
	inbound, outbound          []proto.Message
	opened, explicit, wildcard bool
	names                      map[string]bool
	// sent is what the server takes the client to have.
	sent              map[string]string
	crossed           map[string]bool
	nonce, unanswered int
	mayAnswer         bool
}

func (m *model) connect(p *peer) {
	*m = model{peer: p, isDelta: m.isDelta, truth: m.truth, names: make(map[string]bool), sent: make(map[string]string), crossed: make(map[string]bool)}
}

// hear takes in one request, and reports whether there was one.
func (m *model) hear() bool {
	if m.inbound = append(m.inbound, m.take()...); len(m.inbound) == 0 {
		return false
	}
	switch req := m.inbound[0].(type) {
	case *discoveryv3.DiscoveryRequest:
		if m.nonce == 0 || req.GetResponseNonce() == fmt.Sprint(m.nonce) {
			clear(m.names)
			m.wildcard = false
			m.subscribe(req.GetResourceNames())
			m.wildcard = m.wildcard || !m.explicit
		}
	case *discoveryv3.DeltaDiscoveryRequest:
		if req.GetResponseNonce() != "" {
			m.unanswered--
		}
		m.subscribe(req.GetResourceNamesSubscribe())
		for _, name := range req.GetResourceNamesUnsubscribe() {
			delete(m.names, name)
			m.wildcard = m.wildcard && name != "*"
		}
		m.wildcard = m.wildcard || !m.explicit
		maps.Copy(m.sent, req.GetInitialResourceVersions())
	}
	m.inbound = m.inbound[1:]
	m.forgetUnwanted()
	m.respond()
	return true
}

// forgetUnwanted keeps in mind, in delta, what may have been on its way when it was
// unsubscribed from. No client could tell that from the answer to a new subscription.
func (m *model) forgetUnwanted() {
	for name := range m.sent {
		if !m.wildcard && !m.names[name] {
			delete(m.sent, name)
			m.crossed[name] = m.crossed[name] || m.isDelta && m.unanswered > 0
		}
	}
	for name, crossed := range m.crossed {
		if crossed && (m.wildcard || m.names[name]) {
			m.sent[name], m.crossed[name] = "unknown", false
		}
	}
}

func (m *model) subscribe(names []string) {
	m.mayAnswer = true
	for _, name := range names {
		m.explicit, m.names[name], m.wildcard = true, true, m.wildcard || name == "*"
	}
}

func (m *model) respond() {
	due := maps.Clone(m.truth)
	maps.DeleteFunc(due, func(name, _ string) bool { return !m.wildcard && !m.names[name] })
	if !m.mayAnswer || maps.Equal(due, m.sent) && (m.isDelta || m.opened) {
		return
	}
	m.nonce++
	m.unanswered++
	url, nonce := xds.ClusterType().URL(), fmt.Sprint(m.nonce)
	state := &discoveryv3.DiscoveryResponse{TypeUrl: url, VersionInfo: fmt.Sprint(due), Nonce: nonce}
	delta := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: url, Nonce: nonce}
	for _, name := range slices.Sorted(maps.Keys(due)) {
		state.Resources = append(state.Resources, pack(m.t, cluster(name, due[name])))
		if m.sent[name] != due[name] {
			delta.Resources = append(delta.Resources, m.versioned(name, due[name]))
		}
	}
	for name := range m.sent {
		if due[name] == "" {
			delta.RemovedResources = append(delta.RemovedResources, name)
		}
	}
	m.sent, m.opened, m.mayAnswer = due, true, m.isDelta
	m.outbound = append(m.outbound, map[bool]proto.Message{false: state, true: delta}[m.isDelta])
}

// speak lets one response arrive, and reports whether there was one.
func (m *model) speak() bool {
	if len(m.outbound) == 0 {
		return false
	}
	must(m.t, m.Write(m.outbound[0]))
	m.outbound = m.outbound[1:]
	return true
}

func (m *model) set(name, content string) {
	if m.truth[name] = content; content == "" {
		delete(m.truth, name)
	}
	m.respond()
}

// state is what a consumer of the names should hold.
func (m *model) state(names []string) string {
	var list []string
	for _, name := range slices.Sorted(maps.Keys(m.truth)) {
		if len(names) == 0 || slices.Contains(names, name) {
			list = append(list, name+"="+m.truth[name])
		}
	}
	return strings.Join(list, " ")
}

func TestEveryConsumerEndsWithTheServersState(t *testing.T) {
	for name, api := range map[string]string{"state of the world": sotwAPI, "delta": deltaAPI} {
		t.Run(name, func(t *testing.T) {
			proptest.Check(t, func(t *rapid.T) {
				rapid.SyncTest(t, func(t *rapid.T) { checkConvergence(t, api) })
			})
		})
	}
}

func checkConvergence(t *rapid.T, api string) {
	type watcher struct {
		*consumer
		names []string
	}
	script, anyName := make(xdstest.Script), rapid.SampledFrom([]string{"a", "b", "c"})
	r, server := newRig(t, script, api), &model{isDelta: api == deltaAPI, truth: make(map[string]string)}
	var watchers []watcher
	watch := func() {
		names := rapid.SliceOfN(anyName, 0, 2).Draw(t, "names")
		watchers = append(watchers, watcher{r.watch(ads, xds.ClusterType(), names...), names})
	}
	watch()
	server.connect(acceptPeer(t, script))
	resume := func() {}
	steps := map[string]func(){
		"watch": watch,
		"release": func() {
			if len(watchers) > 0 {
				i := rapid.IntRange(0, len(watchers)-1).Draw(t, "watcher")
				watchers[i].release()
				watchers = slices.Delete(watchers, i, i+1)
			}
		},
		"set": func() {
			server.set(anyName.Draw(t, "name"), rapid.SampledFrom([]string{"1", "2", "bad", ""}).Draw(t, "content"))
		},
		"hear":      func() { server.hear() },
		"speak":     func() { server.speak() },
		"pause":     func() { resume(); resume = r.Pause(xds.ClusterType()) },
		"resume":    func() { resume() },
		"reconnect": func() { server.End(); server.connect(acceptPeer(t, script)) },
	}
	choices := append(slices.Sorted(maps.Keys(steps)), "hear", "speak", "set", "hear", "speak")
	for range rapid.IntRange(10, 80).Draw(t, "steps") {
		steps[rapid.SampledFrom(choices).Draw(t, "step")]()
		server.inbound = append(server.inbound, server.take()...)
	}

	resume()
	for _, name := range slices.Sorted(maps.Keys(server.truth)) {
		if server.truth[name] == "bad" {
			server.set(name, "3")
		}
	}
	for turns := 0; ; turns++ {
		if time.Sleep(time.Second); !server.hear() && !server.speak() {
			break
		}
		if turns > 1000 {
			t.Fatalf("client and server never fall silent")
		}
	}
	for _, w := range watchers {
		if got, want := w.state(), server.state(w.names); got != want {
			t.Errorf("the consumer of %q holds %q, want %q", w.names, got, want)
		}
	}
}

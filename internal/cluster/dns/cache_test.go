package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// cacheRig is a cache named "c", and its resolver. A record lists addresses, or the words
// "fail", "silent" and "silent6". Every answer takes a millisecond, and has a TTL of 10 s.
type cacheRig struct {
	*Cache
	t     *testing.T
	store stats.Store

	mu      sync.Mutex
	records map[string]string
	asked   map[string]int
}

func withCache(t *testing.T, settings string, test func(t *testing.T, r *cacheRig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &cacheRig{t: t, records: make(map[string]string), asked: make(map[string]int)}
		all, resource := NewCaches(r.store.Root()), compiletest.NewResource(t)
		defer all.Close()
		r.Cache = all.Acquire(resource.Scope(), compiletest.Parse(t, new(dfpv3.DnsCacheConfig), `name: "c" `+settings), User{})
		r.resolver = r
		r.set("early.test", "192.0.2.9")
		compiletest.Start(t, resource)
		test(t, r)
	})
}

func (r *cacheRig) set(name, record string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records[name] = record
}

func (r *cacheRig) lookup(ctx context.Context, name string, v version) (answer, error) {
	r.mu.Lock()
	record := r.records[name]
	if v == ipv4 {
		r.asked[name]++
	}
	r.mu.Unlock()
	if record == "silent" || v == ipv6 && strings.Contains(record, "silent6") {
		<-ctx.Done()
		return answer{}, ctx.Err()
	}
	if time.Sleep(time.Millisecond); record == "fail" {
		return answer{}, errors.New("SERVFAIL")
	}
	found := answer{ttl: 10 * time.Second}
	for word := range strings.FieldsSeq(record) {
		if address, err := netip.ParseAddr(word); err == nil && address.Is4() == (v == ipv4) {
			found.addresses = append(found.addresses, address)
		}
	}
	return found, nil
}

// want takes the addresses, or the details of the fault, and how long it takes to say.
func (r *cacheRig) want(name, want string, wait time.Duration) {
	r.t.Helper()
	host, _ := ParseHost(name)
	start := time.Now()
	addresses, err := r.Resolve(r.t.Context(), host)
	got := strings.Trim(fmt.Sprint(addresses), "[]")
	if failure, ok := errors.AsType[*message.DestinationError](err); ok {
		if got = failure.Fault.Details(); failure.Address.IsValid() {
			got += " " + failure.Address.String()
		}
	}
	if took := time.Since(start); got != want || took != wait {
		r.t.Errorf("%s: %q after %v, want %q after %v", name, got, took, want, wait)
	}
}

func (r *cacheRig) wantAsked(name string, want int) {
	r.t.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.asked[name] != want {
		r.t.Errorf("%s was looked up %d times, want %d", name, r.asked[name], want)
	}
}

func (r *cacheRig) wantStat(name string, want int64) {
	r.t.Helper()
	if got, _ := r.store.Value("dns_cache.c." + name); got != want {
		r.t.Errorf("%s = %d, want %d", name, got, want)
	}
}

const (
	ms         = time.Millisecond
	unresolved = "dns_resolution_failure"
	refusedAt  = "destination_address_refused "
)

func filterOf(invert bool, prefixes ...string) string {
	text := fmt.Sprint("resolved_address_filter { invert_match: ", invert)
	for _, p := range prefixes {
		address, bits, _ := strings.Cut(p, "/")
		text += fmt.Sprintf(" ranges { address_prefix: %q prefix_len { value: %s } }", address, bits)
	}
	return text + "}"
}

func TestOneLookUpServesAllAndIsRenewed(t *testing.T) {
	withCache(t, `preresolve_hostnames { address: "early.test" port_value: 443 }`, func(_ *testing.T, r *cacheRig) {
		r.set("a.test", "192.0.2.1")
		var all sync.WaitGroup
		for range 20 {
			all.Go(func() { r.want("A.test", "192.0.2.1", ms) })
		}
		all.Wait()
		r.wantAsked("a.test", 1)
		r.wantAsked("early.test", 1)
		r.want("early.test", "192.0.2.9", 0)

		r.set("a.test", "192.0.2.2")
		time.Sleep(9 * time.Second)
		r.want("a.test", "192.0.2.1", 0)
		r.wantAsked("a.test", 1)
		time.Sleep(2 * time.Second)
		r.want("a.test", "192.0.2.1", 0)
		time.Sleep(2 * ms)
		r.want("a.test", "192.0.2.2", 0)

		r.set("a.test", "192.0.2.3")
		time.Sleep(time.Minute)
		r.want("a.test", "192.0.2.3", ms)
		time.Sleep(4*time.Minute + time.Second)
		r.want("a.test", "192.0.2.3", ms)
		r.wantStat("host_removed", 1)
		r.wantStat("num_hosts", 1)
	})
}

func TestAddressesOutlastAnOutage(t *testing.T) {
	for record, firstWait := range map[string]time.Duration{"silent": renewalWait, "fail": ms, "": ms} {
		withCache(t, "", func(_ *testing.T, r *cacheRig) {
			r.set("a.test", "192.0.2.1")
			r.want("a.test", "192.0.2.1", ms)
			r.set("a.test", record)
			time.Sleep(time.Minute)
			r.want("a.test", "192.0.2.1", firstWait)
			for range 20 {
				time.Sleep(time.Minute)
				r.want("a.test", "192.0.2.1", 0)
			}
			time.Sleep(time.Minute)
			r.set("a.test", "192.0.2.2")
			r.want("a.test", "192.0.2.1", 0)
			time.Sleep(2 * ms)
			r.want("a.test", "192.0.2.2", 0)
		})
	}
}

func TestHowLongAFailureIsRemembered(t *testing.T) {
	for settings, life := range map[string]time.Duration{
		"":                                     failureLife,
		"disable_dns_refresh_on_failure: true": 0,
		"dns_failure_refresh_rate { base_interval { seconds: 100 } max_interval { seconds: 100 } }": 100 * time.Second,
	} {
		withCache(t, settings+" dns_query_timeout { seconds: 2 }", func(_ *testing.T, r *cacheRig) {
			r.set("a.test", "silent")
			r.want("a.test", unresolved, 2*time.Second)
			r.wantStat("dns_query_timeout", 1)
			r.wantStat("dns_query_failure", 1)
			if r.set("a.test", "192.0.2.1"); life > 0 {
				r.want("a.test", unresolved, 0)
			}
			time.Sleep(life)
			r.want("a.test", "192.0.2.1", ms)
		})
	}
}

func TestFamilies(t *testing.T) {
	for family, want := range map[string]string{
		"AUTO":         "2001:db8::1 192.0.2.1 192.0.2.2",
		"V4_PREFERRED": "192.0.2.1 2001:db8::1 192.0.2.2",
		"V4_ONLY":      "192.0.2.1 192.0.2.2",
		"V6_ONLY":      "2001:db8::1",
	} {
		withCache(t, "dns_lookup_family: "+family, func(_ *testing.T, r *cacheRig) {
			r.set("a.test", "192.0.2.1 192.0.2.2 192.0.2.1 2001:db8::1")
			r.want("a.test", want, ms)
		})
	}
	withCache(t, "", func(_ *testing.T, r *cacheRig) {
		r.set("a.test", "192.0.2.1 silent6")
		r.want("a.test", "192.0.2.1", ms+otherVersionWait)
	})
}

func TestAFloodOfNamesShutsNobodyOut(t *testing.T) {
	withCache(t, "max_hosts { value: 3 } dns_cache_circuit_breaker { max_pending_requests { value: 4 } }", func(_ *testing.T, r *cacheRig) {
		r.set("old.test", "192.0.2.1")
		r.want("old.test", "192.0.2.1", ms)
		for i := range 50 {
			r.want(fmt.Sprintf("absent%d.test", i), unresolved, ms)
		}
		r.want("old.test", "192.0.2.1", 0)

		var flood sync.WaitGroup
		defer flood.Wait()
		for i := range 4 {
			name, want, wait := fmt.Sprintf("slow%d.test", i), unresolved, 5*time.Second
			if r.set(name, "silent"); i == 0 {
				want, wait = message.LookupOverflow.Details(), 4*ms
			}
			flood.Go(func() { r.want(name, want, wait) })
			time.Sleep(ms)
		}
		for i := range 10 {
			name := fmt.Sprintf("new%d.test", i)
			r.set(name, "192.0.2.2")
			r.want(name, "192.0.2.2", ms)
			r.want("old.test", "192.0.2.1", 0)
		}
		r.wantStat("num_hosts", 3)
		r.wantStat("dns_rq_pending_overflow", 1)
	})
}

func TestGuard(t *testing.T) {
	withCache(t, filterOf(false, "127.0.0.0/8", "10.0.0.0/8", "::1/128", "fe80::/10"), func(_ *testing.T, r *cacheRig) {
		for _, address := range []string{
			"10.1.2.3", "::1", "fe80::1%eth0", "0.0.0.0", "::", "64:ff9b::a01:203", "64:ff9b:1::a01:203", "64:ff9b::a01:203%eth0",
			"2002:a01:203::1", "::a01:203", "::ffff:0:a01:203",
		} {
			r.want(address, refusedAt+address, 0)
			r.set("a.test", address)
			time.Sleep(time.Minute)
			r.want("a.test", refusedAt+address, ms)
		}
		r.want("::ffff:10.1.2.3", refusedAt+"10.1.2.3", 0)
		r.want("64:ff9b::c000:201", "64:ff9b::c000:201", 0)
		r.want("2001:db8::1%eth0", "invalid_destination", 0)

		r.set("b.test", "10.1.2.3 192.0.2.1 ::1")
		r.want("b.test", "192.0.2.1", ms)
		r.set("b.test", "10.1.2.3")
		time.Sleep(time.Minute)
		r.want("b.test", refusedAt+"10.1.2.3", ms)
	})
	withCache(t, filterOf(false, "::ffff:10.0.0.0/104"), func(_ *testing.T, r *cacheRig) {
		r.want("::ffff:10.1.2.3", refusedAt+"10.1.2.3", 0)
		r.want("192.0.2.1", "192.0.2.1", 0)
	})
	withCache(t, filterOf(true, "192.0.2.0/24", "64:ff9b::/96"), func(_ *testing.T, r *cacheRig) {
		r.want("::ffff:192.0.2.1", "192.0.2.1", 0)
		r.want("64:ff9b::c000:201", "64:ff9b::c000:201", 0)
		r.want("64:ff9b::a01:203", refusedAt+"64:ff9b::a01:203", 0)
		r.want("198.51.100.1", refusedAt+"198.51.100.1", 0)
	})
}

func TestWhatIsAHost(t *testing.T) {
	for _, text := range []string{
		"", ".", "0x7f.1", "2130706433", "0177.0.0.1", "127.1", "127.0.0.1.", "0X7F000001", "1.0x", "a.1", "a..b", "a b", "a/b", "a@b",
		"é.test", "a\x00", strings.Repeat("a", 64), strings.Repeat("a.", 128),
	} {
		if host, ok := ParseHost(text); ok {
			t.Errorf("%q is taken for %v", text, host)
		}
	}
	for _, text := range []string{"a", "1.a", "0xg", "_a-b.test.", "1e1"} {
		if host, ok := ParseHost(text); !ok || host.IsAddress() {
			t.Errorf("%q is not taken for a name", text)
		}
	}
}

func TestLocalhostNeedsNoNameServer(t *testing.T) {
	c := newClient()
	c.hostsFile, c.configFile = t.TempDir()+"/hosts", t.TempDir()+"/resolv.conf"
	for _, name := range []string{"localhost", "app.Localhost."} {
		if found, err := resolve(t.Context(), c, name, bothFamilies); fmt.Sprint(found.addresses) != "[127.0.0.1 ::1]" {
			t.Errorf("%s: %v, %v", name, found.addresses, err)
		}
	}
}

func TestAllWhoNameACacheMustAgree(t *testing.T) {
	all := NewCaches(new(stats.Store).Root())
	defer all.Close()
	acquire := func(cluster, settings string) (*Cache, *compile.Resource) {
		resource := compiletest.NewResource(t)
		return all.Acquire(resource.Scope(), compiletest.Parse(t, new(dfpv3.DnsCacheConfig), `name: "c" `+settings), User{Cluster: cluster}), resource
	}
	const other = "max_hosts { value: 1 }"
	first, _ := acquire("a", "")
	shared, filter := acquire("", "")
	if shared != first {
		t.Error("the cache is not shared")
	}
	for _, cluster := range []string{"", "a", "b"} {
		_, resource := acquire(cluster, other)
		compiletest.WantProblem(t, resource, "already in use with different settings")
		resource.Release()
	}
	filter.Release()
	successor, resource := acquire("a", other)
	if compiletest.Start(t, resource); successor.MaxHosts != 1 {
		t.Error("a cluster's next version has the cache of the last")
	}
}

func TestCacheThatNeedsTTLsLeavesTheSystemResolver(t *testing.T) {
	all := NewCaches(new(stats.Store).Root())
	defer all.Close()
	for _, needs := range []bool{false, true} {
		c := all.Acquire(compiletest.NewResource(t).Scope(), &dfpv3.DnsCacheConfig{Name: "c"}, User{Renewal: Renewal{NeedsTTL: needs}})
		if _, system := c.resolver.(systemResolver); system == needs {
			t.Errorf("with NeedsTTL %v, the resolver is a %T", needs, c.resolver)
		}
	}
}

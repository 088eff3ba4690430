package jwks

import (
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// rsaKeyStarting has a modulus of 2048 bits that starts as given.
func rsaKeyStarting(start string) string {
	return fmt.Sprintf(`{"kty":"RSA","e":"AQAB","n":%q}`, start+strings.Repeat("B", 341-len(start))+"w")
}

func placeholderSet() string {
	return string(document(rsaKeyStarting("0xObjM0UvS_oaazjpEYlAbwctEJ4L8pH")))
}

func TestNoPlaceholderEverVerifies(t *testing.T) {
	oldest := func(uri string) string {
		modulus := base64.RawURLEncoding.EncodeToString([]byte("Error-IstiodFailedToFetchJwksUri-" + uri))
		return fmt.Sprintf(`{"e":"AQAB","kid":"abc","kty":"RSA","n":%q}`, modulus)
	}
	ordinary := rsaKeyStarting("0xObjM0UvS_oaazjpEYlAbwctEJ4L8pG")
	for _, key := range []string{
		rsaKeyStarting("0xObjM0UvS_oaazjpEYlAbwctEJ4L8pH"), rsaKeyStarting("vqS7RN4b34i3_5YyhygtBe33gI6GK_0l"),
		rsaKeyStarting("vqS7RN4b34i3/5YyhygtBe33gI6GK/0l"), rsaKeyStarting("AAAAvqS7RN4b34i3_5YyhygtBe33gI6GK_0l"),
		oldest(""), oldest("https://idp.test/" + strings.Repeat("long", 60)),
	} {
		if _, err := parseSet(document(key), nil); !errors.Is(err, errPlaceholder) {
			t.Errorf("%s alone: %v", key, err)
		}
		if set := must(parseSet(document(key, ordinary), nil)); len(set.keys) != 1 {
			t.Errorf("%s beside a real key: %d keys", key, len(set.keys))
		}
	}
}

type testChain struct {
	name    string
	match   string
	retired []func()
}

func (c *testChain) Identity() string        { return c.name + c.match }
func (c *testChain) Named() bool             { return c.name != "" }
func (c *testChain) OnRetire(retired func()) { c.retired = append(c.retired, retired) }

// pushes plays versions of listeners into a cache whose staleness limit is an hour.
type pushes struct {
	*testing.T
	cache *Cache
	stats stats.Store
	log   xdstest.Log
}

type pushed struct {
	*Source
	*compile.Resource
	chain *testChain
}

func withPushes(t *testing.T, test func(p *pushes)) {
	synctest.Test(t, func(t *testing.T) {
		p := &pushes{T: t}
		p.cache = NewCache(Options{Log: p.log.Logger(), Stats: p.stats.Root(), StalenessLimit: time.Hour})
		defer p.cache.Close()
		test(p)
	})
}

func (p *pushes) compile(listener string, chain *testChain, who Provider, keys string) pushed {
	v := pushed{Resource: compiletest.NewResource(p), chain: chain}
	v.Name(listener)
	who.Chain = chain
	v.Source = p.cache.Local(v.Scope(), &corev3.DataSource{Specifier: &corev3.DataSource_InlineString{InlineString: keys}}, who)
	return v
}

// push starts a version, and retires those that it replaces but leaves them draining.
func (p *pushes) push(keys string, replaces ...pushed) pushed {
	v := p.compile("in", &testChain{}, Provider{Issuer: "idp"}, keys)
	compiletest.Start(p, v.Resource)
	for _, old := range replaces {
		old.retire()
	}
	return v
}

func (v pushed) retire() {
	for _, retired := range v.chain.retired {
		retired()
	}
}

func (p *pushes) want(v pushed, ids string, keeping, refusing int64) {
	p.Helper()
	synctest.Wait()
	scope := p.stats.Root().Sub("server.jwks_placeholder")
	got := fmt.Sprint(strings.Join(v.Keys(time.Now()).IDs(), ","), " ", scope.Gauge("keeping").Value(), " ", scope.Gauge("refusing").Value())
	if want := fmt.Sprint(ids, " ", keeping, " ", refusing); got != want {
		p.Errorf("keys, keeping and refusing = %q, want %q", got, want)
	}
}

func (p *pushes) wantTold(text string) {
	p.Helper()
	if list := p.cache.Overview(); len(list) != 1 || list[0].Err == nil || !strings.Contains(list[0].Err.Error(), text) {
		p.Errorf("overview = %v, want %q", list, text)
	}
	if !strings.Contains(p.log.String(), text) {
		p.Errorf("the log lacks %q", text)
	}
}

func TestRealKeysOutlastPlaceholdersUpToTheLimit(t *testing.T) {
	withPushes(t, func(p *pushes) {
		v := p.push(keySet("a"))
		time.Sleep(48 * time.Hour)
		v = p.push(placeholderSet(), v)
		p.want(v, "a", 1, 0)
		p.wantTold("the last real keys stay in use")

		time.Sleep(59 * time.Minute)
		v = p.push(placeholderSet(), v)
		p.want(v, "a", 1, 0)
		time.Sleep(time.Minute)
		p.want(v, "", 0, 1)
		p.wantTold("passed the staleness limit")
		v = p.push(placeholderSet(), v)
		p.want(v, "", 0, 1)

		v = p.push(keySet("b"), v)
		time.Sleep(48 * time.Hour)
		p.want(v, "b", 0, 0)
		p.want(p.push(placeholderSet(), v), "b", 1, 0)
	})
}

func TestARemovedProviderLeavesNoKeysWhileItDrains(t *testing.T) {
	withPushes(t, func(p *pushes) {
		p.push(keySet("a")).retire()
		p.want(p.push(placeholderSet()), "", 0, 1)
		p.wantTold("no earlier keys")
	})
}

func TestOnlyAcceptedPushesGiveKeys(t *testing.T) {
	withPushes(t, func(p *pushes) {
		active := p.push(keySet("a"))
		p.compile("in", &testChain{}, Provider{Issuer: "idp"}, keySet("refused")).Release()
		p.compile("in", &testChain{}, Provider{Issuer: "idp"}, placeholderSet()).Release()
		time.Sleep(2 * time.Hour)
		first := p.push(placeholderSet())
		p.want(first, "a", 1, 0)
		first.Release()

		warming := p.push(keySet("b"))
		p.want(p.push(placeholderSet(), warming, active), "b", 1, 0)
	})
}

func TestKeysServeNoOtherProvider(t *testing.T) {
	withPushes(t, func(p *pushes) {
		p.push(keySet("a"))
		for i, other := range []pushed{
			p.compile("other", &testChain{name: "other"}, Provider{Issuer: "idp"}, placeholderSet()),
			p.compile("in", &testChain{name: "other"}, Provider{Issuer: "idp"}, placeholderSet()),
			p.compile("in", &testChain{}, Provider{Issuer: "other"}, placeholderSet()),
			p.compile("in", &testChain{}, Provider{Issuer: "idp", Policy: "other"}, placeholderSet()),
			p.compile("in", &testChain{}, Provider{Issuer: "idp", Filter: "other"}, placeholderSet()),
		} {
			compiletest.Start(p, other.Resource)
			p.want(other, "", 0, int64(i+1))
		}
	})
}

func TestAGatewaysNewChainTakesTheKeysOfItsOthers(t *testing.T) {
	withPushes(t, func(p *pushes) {
		start := func(listener string, chain *testChain, keys string) pushed {
			v := p.compile(listener, chain, Provider{Issuer: "idp"}, keys)
			compiletest.Start(p, v.Resource)
			return v
		}
		start("waypoint", &testChain{name: "service"}, keySet("theirs"))
		p.push(placeholderSet(), p.push(keySet("a")))
		time.Sleep(30 * time.Minute)
		start("lagging", &testChain{}, keySet("a"))
		p.want(start("in", &testChain{match: "more hosts"}, placeholderSet()), "a", 2, 0)
		added := start("added", &testChain{}, placeholderSet())
		p.want(added, "a", 3, 0)

		start("static", &testChain{}, keySet("b"))
		p.want(start("in doubt", &testChain{}, placeholderSet()), "", 3, 1)
		time.Sleep(30 * time.Minute)
		p.want(added, "", 0, 4)
	})
}

func TestProvidersThatCannotBeToldApartKeepNothing(t *testing.T) {
	withPushes(t, func(p *pushes) {
		chain := &testChain{}
		for _, id := range []string{"a", "b"} {
			compiletest.Start(p, p.compile("in", chain, Provider{Issuer: "idp"}, keySet(id)).Resource)
		}
		p.want(p.push(placeholderSet()), "", 0, 1)
	})
}

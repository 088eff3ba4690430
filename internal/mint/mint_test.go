package mint

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
	"weak"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func verify(ca, leaf *tls.Certificate, host string) error {
	roots := x509.NewCertPool()
	roots.AddCert(ca.Leaf)
	_, err := leaf.Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: host})
	return err
}

func TestTheCAVouchesForItsHostsAlone(t *testing.T) {
	hosts := []string{"api.test", "a.api.test", "other.test", "127.0.0.1", "127.0.0.2", "::1"}
	for _, c := range []struct {
		names     []string
		addresses []netip.Addr
		want      string
	}{
		{[]string{"api.test"}, nil, "[api.test a.api.test]"},
		{nil, []netip.Addr{netip.MustParseAddr("127.0.0.1")}, "[127.0.0.1]"},
		{nil, nil, "[]"},
		{[]string{"api.test", "*"}, nil, fmt.Sprint(hosts)},
	} {
		ca := must(NewCA(c.names, c.addresses))
		var trusted []string
		for _, host := range hosts {
			if verify(ca, must(new(Cache).Leaf(ca, host)), host) == nil {
				trusted = append(trusted, host)
			}
		}
		if fmt.Sprint(trusted) != c.want {
			t.Errorf("a CA for %v %v vouches for %v", c.names, c.addresses, trusted)
		}
	}
}

func TestLeavesAreKeptWhileTheyAreFresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca, cache := must(NewCA([]string{"test"}, nil)), new(Cache)
		first := must(cache.Leaf(ca, "a.test"))
		time.Sleep(leafLife/2 - time.Minute)
		if must(cache.Leaf(ca, "a.test")) != first {
			t.Error("a fresh leaf was made again")
		}
		time.Sleep(leafLife)
		if err := verify(ca, must(cache.Leaf(ca, "a.test")), "a.test"); err != nil {
			t.Errorf("after the first leaf's life: %v", err)
		}
		next := must(NewCA([]string{"test"}, nil))
		if err := verify(next, must(cache.Leaf(next, "a.test")), "a.test"); err != nil {
			t.Errorf("after the CA changed: %v", err)
		}
		for i := range mostLeaves + 10 {
			must(cache.Leaf(next, fmt.Sprint(i, ".test")))
		}
		if len(cache.leaves) != mostLeaves {
			t.Errorf("the cache holds %d", len(cache.leaves))
		}
		if _, err := cache.Leaf(first, "a.test"); err == nil {
			t.Error("a leaf signed another")
		}
	})
}

func TestTheCacheKeepsNoHeadAlive(t *testing.T) {
	cache, head := new(Cache), strings.Repeat("api.test", 500)
	memory := weak.Make(unsafe.StringData(head))
	must(cache.Leaf(must(NewCA([]string{"api.test"}, nil)), head[:len("api.test")]))
	if runtime.GC(); memory.Value() != nil || len(cache.leaves) != 1 {
		t.Errorf("the head is alive, or %d leaves are cached", len(cache.leaves))
	}
}

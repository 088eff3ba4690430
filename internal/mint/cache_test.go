package mint

import (
	"crypto/tls"
	"errors"
	"fmt"
	"testing"
)

func TestAFloodOfNamesIsBoundedAndDelaysNoKnownHost(t *testing.T) {
	ca, err := NewCA([]string{"*"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	var cache Cache
	known, err := cache.Leaf(ca, "known.test")
	if err != nil {
		t.Fatal(err)
	}
	cache.signing.Lock()
	var last func() (*tls.Certificate, error)
	for i := range mostOrders {
		_, last = cache.find(order{ca, fmt.Sprint("h", i, ".test")})
	}
	if leaf, err := cache.Leaf(ca, "known.test"); leaf != known {
		t.Errorf("a known host got another certificate, or %v", err)
	}
	if _, err := cache.Leaf(ca, "late.test"); !errors.Is(err, errBusy) {
		t.Errorf("one host too many got %v", err)
	}
	_, shared := cache.find(order{ca, fmt.Sprint("h", mostOrders-1, ".test")})
	cache.signing.Unlock()

	first, _ := last()
	if second, err := shared(); err != nil || second != first {
		t.Errorf("two clients of one host got different certificates, or %v", err)
	}
	if _, err := cache.Leaf(ca, "late.test"); err != nil {
		t.Errorf("once there is room: %v", err)
	}
}

package traffic

import (
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func partnerStandIns() *standIns {
	return newStandIns([]*outsidePeer{{suffixes: []string{".partner.test"}, address: "Gateway.partner.test:15008"}})
}

func TestOnlyListedNamesGetStandIns(t *testing.T) {
	for name, want := range map[string]bool{"DB.partner.test.": true, "partner.test.": false, "gateway.partner.test.": false, `a\ b.partner.test.`: false} {
		if ip, err := partnerStandIns().addressOf(name); err != nil || ip.IsValid() != want {
			t.Errorf("%s got %v, %v", name, ip, err)
		}
	}
}

func TestAStandInKeepsItsNameWhileInUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, names := partnerStandIns(), make(map[netip.Addr]string)
		var name string
		for err := error(nil); err == nil; {
			var ip netip.Addr
			name = fmt.Sprint(len(names), ".partner.test")
			if ip, err = s.addressOf(name); names[ip] != "" {
				t.Fatalf("%s got the address of %s", name, names[ip])
			}
			names[ip] = name
		}
		first, _ := s.addressOf("0.partner.test")
		if len(names) < 10_000 || s.nameAt(first) != "0.partner.test" || names[first] != "0.partner.test" {
			t.Errorf("after %d names, the first has %v, which stands for %q", len(names), first, s.nameAt(first))
		}
		time.Sleep(standInLife)
		if ip, err := s.addressOf(name); err != nil || s.nameAt(ip) != name {
			t.Errorf("once the others are unused: %v, %v", ip, err)
		}
	})
}

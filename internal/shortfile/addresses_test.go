package shortfile

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/proptest"
)

func TestSubtractLeavesAllButTheHole(t *testing.T) {
	address := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{10, 0, rapid.ByteRange(0, 3).Draw(t, "third"), rapid.Byte().Draw(t, "last")})
	})
	proptest.Check(t, func(t *rapid.T) {
		from := netip.PrefixFrom(address.Draw(t, "from"), rapid.IntRange(7, 32).Draw(t, "bits")).Masked()
		hole := netip.PrefixFrom(address.Draw(t, "hole"), rapid.IntRange(7, 32).Draw(t, "bits")).Masked()
		rest := subtract(from, hole)
		for probe := netip.MustParseAddr("10.0.0.0"); probe.As4()[2] < 5; probe = probe.Next() {
			if slices.ContainsFunc(rest, func(p netip.Prefix) bool { return p.Contains(probe) }) != (from.Contains(probe) && !hole.Contains(probe)) {
				t.Fatalf("%v less %v is %v, which is wrong about %v", from, hole, rest, probe)
			}
		}
	})
}

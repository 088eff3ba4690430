package directory

import (
	"fmt"
	"maps"
	"net/netip"
	"time"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// absence is how long an HBONE workload's address stays the mesh's after its removal. A VM's
// entry is removed whenever its proxy is cut off from the control plane for some seconds.
const absence = 5 * time.Minute

// guards has the addresses that would otherwise pass for outside the mesh, and get plaintext.
type guards struct {
	// rejected has what each rejected resource claims, and rejectedIn the reverse.
	rejected   map[string][]addressRange
	rejectedIn multimap[addressRange, string]
	// left has when an HBONE workload gave up an address, and swept when it was last pruned.
	left  map[place]time.Time
	swept time.Time
}

func (g *guards) distrust(name string, msg *workloadpb.Address) {
	g.forgive(name)
	claim := func(network string, raw []byte, length *uint32) {
		ip, err := parseIP(raw)
		if err != nil {
			return
		}
		bits := uint32(ip.BitLen())
		if length != nil {
			bits = min(bits, *length)
		}
		r := addressRange{network, netip.PrefixFrom(ip, int(bits)).Masked()}
		g.rejected[name] = append(g.rejected[name], r)
		g.rejectedIn.set(r, name, true)
	}
	if w := msg.GetWorkload(); w.GetNetworkMode() != workloadpb.Workload_HOST_NETWORK {
		for _, raw := range w.GetAddresses() {
			claim(w.GetNetwork(), raw, nil)
		}
	}
	for _, address := range msg.GetService().GetAddresses() {
		claim(address.GetNetwork(), address.GetAddress(), address.Length)
	}
}

func (g *guards) forgive(name string) {
	for _, r := range g.rejected[name] {
		g.rejectedIn.set(r, name, false)
	}
	delete(g.rejected, name)
}

func (g *guards) sweep() {
	if time.Since(g.swept) >= absence {
		g.swept = time.Now()
		maps.DeleteFunc(g.left, func(_ place, when time.Time) bool { return time.Since(when) >= absence })
	}
}

// allowPlaintext returns why an address may not take it, or nil. held is true if a workload
// is there, which outranks any range.
func (g *guards) allowPlaintext(p place, held bool) error {
	if when, ok := g.left[p]; ok && !held && time.Since(when) < absence {
		return fmt.Errorf("%v was an HBONE workload's within the last %v, so it may not take plaintext: %w", p.ip, absence, ErrNoEndpoint)
	}
	for bits := p.ip.BitLen(); bits >= 0 && len(g.rejectedIn) > 0; bits-- {
		if names := g.rejectedIn[addressRange{p.network, netip.PrefixFrom(p.ip, bits).Masked()}]; len(names) > 0 {
			return fmt.Errorf("%v belongs to %q, which was rejected, so it may not take plaintext; mend that resource", p.ip, names[0])
		} else if held {
			break
		}
	}
	return nil
}

// Package dns keeps addresses up to date: a [Watcher] those of the names that a cluster lists,
// and a [Cache] those of the names that clients ask for.
package dns

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/sendling/sendling/internal/socket"
)

// family says which of a name's addresses are wanted.
type family uint8

const (
	preferIPv6 family = iota
	preferIPv4
	onlyIPv4
	onlyIPv6
	bothFamilies
)

// version is an IP version, as the net package names it.
type version string

const (
	ipv4 version = "ip4"
	ipv6 version = "ip6"
)

func (f family) versions() []version {
	return [...][]version{
		preferIPv6:   {ipv6, ipv4},
		preferIPv4:   {ipv4, ipv6},
		onlyIPv4:     {ipv4},
		onlyIPv6:     {ipv6},
		bothFamilies: {ipv4, ipv6},
	}[f]
}

// answer is what a name resolves to. A name that does not exist has an empty one.
type answer struct {
	addresses []netip.Addr
	// ttl is zero if it is unknown.
	ttl time.Duration
}

// resolver fails only if it cannot tell what a name's addresses are.
type resolver interface {
	lookup(ctx context.Context, name string, v version) (answer, error)
}

// resolve looks name up in each version that f calls for. Addresses of one version are
// an answer even if the other's look-up fails, since some servers mishandle AAAA queries.
func resolve(ctx context.Context, r resolver, name string, f family) (answer, error) {
	var all answer
	var failure error
	for _, v := range f.versions() {
		found, err := r.lookup(ctx, name, v)
		if err != nil {
			failure = err
		}
		if len(found.addresses) == 0 {
			continue
		}
		if all.addresses == nil || found.ttl < all.ttl {
			all.ttl = found.ttl
		}
		all.addresses = append(all.addresses, found.addresses...)
		if f != bothFamilies {
			break
		}
	}
	if all.addresses == nil {
		return answer{}, failure
	}
	return all, nil
}

// systemResolver resolves names as other programs on the machine do. It learns no TTLs.
type systemResolver struct{ mark uint32 }

func (r systemResolver) lookup(ctx context.Context, name string, v version) (answer, error) {
	system := cmp.Or(socket.MarkedDialer(r.mark).Resolver, new(net.Resolver))
	// Without StrictErrors, a timeout could send us on to the next search domain's host.
	system.StrictErrors = true
	addresses, err := system.LookupNetIP(ctx, string(v), name)
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		return answer{}, nil
	}
	if _, otherVersionOnly := errors.AsType[*net.AddrError](err); otherVersionOnly {
		return answer{}, nil
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap()
	}
	return answer{addresses: addresses}, err
}

// Mark puts a packet mark on the watcher's queries. It must be called before the first.
func (w *Watcher) Mark(mark uint32) { w.resolver = marked(w.resolver, mark) }

func marked(r resolver, mark uint32) resolver {
	if c, ok := r.(*client); ok {
		c.control = socket.Mark(mark)
		return c
	}
	return systemResolver{mark}
}

package traffic

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// standInLife is how long an address keeps its name unused, if another name needs it.
	standInLife = 24 * time.Hour
	// standInChoices is how many addresses a name may be given.
	standInChoices = 16
)

// standIns are the addresses that our DNS gives for the names behind outside peers. A redirected
// connection has only an address, and the real one would tell nothing and get plaintext.
// They are in 240.241.0.0/16, which is reserved, and next to what Istio allocates. A nil one has none.
type standIns struct {
	peers []*outsidePeer

	mu    sync.Mutex
	slots map[uint16]standIn
}

type standIn struct {
	name string
	used time.Time
}

// newStandIns returns nil if no peer lists a name.
func newStandIns(peers []*outsidePeer) (s *standIns) {
	if !slices.ContainsFunc(peers, func(p *outsidePeer) bool { return len(p.names)+len(p.suffixes) > 0 }) {
		return nil
	}
	s = &standIns{peers: peers, slots: make(map[uint16]standIn)}
	// These then keep their addresses over a restart, for clients that look a name up only once.
	for _, p := range peers {
		for _, name := range p.names {
			_, _ = s.addressOf(name) // A failure is reported when the name is asked for.
		}
	}
	return s
}

// addressOf returns an invalid address for a name that is behind no peer.
func (s *standIns) addressOf(name string) (netip.Addr, error) {
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	if s == nil || !s.wanted(name) {
		return netip.Addr{}, nil
	}
	hash := sha256.Sum256([]byte(name))
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fits := range []func(standIn) bool{
		func(held standIn) bool { return held.name == name },
		func(held standIn) bool { return time.Since(held.used) >= standInLife },
	} {
		for pair := range slices.Chunk(hash[:2*standInChoices], 2) {
			if slot := binary.BigEndian.Uint16(pair); fits(s.slots[slot]) {
				s.slots[slot] = standIn{name, time.Now()}
				return netip.AddrFrom4([4]byte{240, 241, pair[0], pair[1]}), nil
			}
		}
	}
	return netip.Addr{}, errors.New("too many names behind outside peers are in use")
}

// wanted leaves out the peers' own names, which we may be resolving ourselves.
func (s *standIns) wanted(name string) (listed bool) {
	for _, p := range s.peers {
		if host, _, _ := net.SplitHostPort(p.address); strings.EqualFold(strings.TrimSuffix(host, "."), name) {
			return false
		}
		listed = listed || p.lists(name)
	}
	return listed && isHostName(name)
}

func (s *standIns) covers(ip netip.Addr) bool {
	return s != nil && ip.Is4() && ip.As4()[0] == 240 && ip.As4()[1] == 241
}

// nameAt returns "" for an address that stands for no name.
func (s *standIns) nameAt(ip netip.Addr) string {
	if !s.covers(ip) {
		return ""
	}
	slot := binary.BigEndian.Uint16(ip.AsSlice()[2:])
	s.mu.Lock()
	defer s.mu.Unlock()
	held, ok := s.slots[slot]
	if ok {
		s.slots[slot] = standIn{held.name, time.Now()}
	}
	return held.name
}

// Package dnstest is a name server on loopback, for tests.
package dnstest

import (
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	wire "github.com/miekg/dns"
)

// Server answers over UDP, with a TTL of one second.
type Server struct {
	Address netip.AddrPort

	mu      sync.Mutex
	records map[string][]string
	queries int
	broken  bool
}

// Start serves the addresses of each name, which has no final dot, until the test ends.
func Start(t testing.TB, records map[string][]string) *Server {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	s, started := &Server{Address: netip.MustParseAddrPort(conn.LocalAddr().String()), records: records}, make(chan struct{})
	server := &wire.Server{PacketConn: conn, Handler: wire.HandlerFunc(s.answer), NotifyStartedFunc: func() { close(started) }}
	go func() { _ = server.ActivateAndServe() }()
	<-started
	t.Cleanup(func() { _ = server.Shutdown() })
	return s
}

// Break has every query from now on answered with SERVFAIL.
func (s *Server) Break() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.broken = true
}

// Queries counts those that have come.
func (s *Server) Queries() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queries
}

func (s *Server) answer(w wire.ResponseWriter, query *wire.Msg) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queries++
	asked, reply := query.Question[0], new(wire.Msg).SetReply(query)
	addresses, exists := s.records[strings.TrimSuffix(asked.Name, ".")]
	if s.broken {
		reply.Rcode, addresses = wire.RcodeServerFailure, nil
	} else if !exists {
		reply.Rcode = wire.RcodeNameError
	}
	header := wire.RR_Header{Name: asked.Name, Rrtype: asked.Qtype, Class: wire.ClassINET, Ttl: 1}
	for _, text := range addresses {
		switch address := netip.MustParseAddr(text); {
		case address.Is4() && asked.Qtype == wire.TypeA:
			reply.Answer = append(reply.Answer, &wire.A{Hdr: header, A: address.AsSlice()})
		case address.Is6() && asked.Qtype == wire.TypeAAAA:
			reply.Answer = append(reply.Answer, &wire.AAAA{Hdr: header, AAAA: address.AsSlice()})
		}
	}
	_ = w.WriteMsg(reply)
}

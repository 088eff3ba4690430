package dnsproxy

import (
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/miekg/dns"

	"github.com/sendling/sendling/internal/mesh/directory"
)

const ttlSeconds = 30

// lookup finds a name as it is, or else without a search domain, which it then returns as stripped.
func (s *Server) lookup(name string) (host directory.Host, stripped string, found bool) {
	self, _ := s.opts.Directory.Self()
	if self == nil {
		// Nothing waits for our workload, since finding the control plane may depend on us.
		return host, "", false
	}
	if host, found = s.opts.Directory.LookupHost(self, name); found {
		return host, "", true
	}
	for _, domain := range s.opts.Resolvers.Search {
		if short, ok := strings.CutSuffix(dns.CanonicalName(name), "."+dns.CanonicalName(domain)); ok {
			if host, found = s.opts.Directory.LookupHost(self, short); found {
				return host, short + ".", true
			}
		}
	}
	return host, "", false
}

// answerFromMesh returns nil for a name that is not the mesh's.
func (s *Server) answerFromMesh(query *dns.Msg) *dns.Msg {
	question := query.Question[0]
	host, stripped, found := s.lookup(question.Name)
	if stripped == "" && s.opts.StandIn != nil {
		if ip, err := s.opts.StandIn(question.Name); err != nil {
			s.overflows.Inc()
			return newReply(query, dns.RcodeServerFailure)
		} else if ip.IsValid() {
			host, found = directory.Host{Addresses: []netip.Addr{ip}}, true
		}
	}
	if !found {
		return nil
	}
	reply := newReply(query, dns.RcodeSuccess)
	reply.Authoritative = true
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttlSeconds}
	var alias []dns.RR
	if stripped != "" && !host.Wildcard {
		cname := &dns.CNAME{Hdr: header, Target: stripped}
		cname.Hdr.Rrtype, header.Name = dns.TypeCNAME, stripped
		alias = []dns.RR{cname}
	}
	var records []dns.RR
	for _, i := range rand.Perm(len(host.Addresses)) {
		switch ip := host.Addresses[i]; {
		case ip.Is4() && question.Qtype == dns.TypeA:
			records = append(records, &dns.A{Hdr: header, A: ip.AsSlice()})
		case ip.Is6() && question.Qtype == dns.TypeAAAA && !s.opts.NoIPv6:
			records = append(records, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
		}
	}
	if len(records) > 0 {
		alias = append(alias, records...)
		reply.Answer = alias
	}
	return reply
}

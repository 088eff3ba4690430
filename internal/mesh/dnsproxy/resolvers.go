package dnsproxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"
)

// Resolvers are where names outside the mesh are sent.
type Resolvers struct {
	// Servers are tried in order.
	Servers []netip.AddrPort
	// Search has the domains that clients append to short names.
	Search []string
}

// ReadResolvers reads a file in the format of resolv.conf.
func ReadResolvers(path string) (Resolvers, error) {
	config, err := dns.ClientConfigFromFile(path)
	if err != nil {
		return Resolvers{}, fmt.Errorf("cannot read the DNS resolvers: %w", err)
	}
	resolvers := Resolvers{Search: config.Search}
	for _, server := range config.Servers {
		address, err := netip.ParseAddrPort(net.JoinHostPort(server, config.Port))
		if err != nil {
			return Resolvers{}, fmt.Errorf("%s: nameserver %q is not an IP address; give one", path, server)
		}
		resolvers.Servers = append(resolvers.Servers, address)
	}
	if len(resolvers.Servers) == 0 {
		return Resolvers{}, fmt.Errorf("%s has no nameserver line; add one, or list the resolvers", path)
	}
	return resolvers, nil
}

// forward returns the first useful answer, or else the last refusal.
func (s *Server) forward(ctx context.Context, query *dns.Msg, overTCP bool) (last *dns.Msg, err error) {
	query = query.Copy()
	// A client's own choice may be easy to guess.
	query.Id = dns.Id()
	for _, server := range s.opts.Resolvers.Servers {
		reply, failure := s.exchange(ctx, server, query, overTCP)
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("resolver %v: %w", server, failure))
			continue
		}
		if last = reply; reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			break
		}
	}
	if last != nil {
		return last, nil
	}
	return nil, err
}

// exchange asks one resolver. A truncated answer goes back to a client of UDP, which then asks by TCP.
func (s *Server) exchange(ctx context.Context, server netip.AddrPort, query *dns.Msg, overTCP bool) (*dns.Msg, error) {
	reply, err := s.ask(ctx, "udp", server, query)
	if overTCP && reply != nil && reply.Truncated {
		return s.ask(ctx, "tcp", server, query)
	}
	if reply != nil && reply.Truncated && reply.Id == query.Id {
		// Some resolvers cut a message in the middle of a record.
		return reply, nil
	}
	return reply, err
}

func (s *Server) ask(ctx context.Context, network string, server netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	ctx, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	conn, err := s.opts.Dial(ctx, network, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	client := dns.Client{Timeout: s.opts.Timeout + time.Second, UDPSize: dns.DefaultMsgSize}
	reply, _, err := client.ExchangeWithConnContext(ctx, query, &dns.Conn{Conn: conn})
	if err == nil && len(reply.Question) > 0 && dns.CanonicalName(reply.Question[0].Name) != dns.CanonicalName(query.Question[0].Name) {
		return nil, errors.New("the answer is for another name")
	}
	return reply, err
}

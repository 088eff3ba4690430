package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	wire "github.com/miekg/dns"

	"github.com/sendling/sendling/internal/socket"
)

// udpSize is the largest reply that we ask for over UDP, chosen not to be fragmented.
const udpSize = 1232

// client asks name servers itself, for what the system's resolver cannot do: use other
// servers, or tell a TTL. It reads the system's two files anew for each look-up.
type client struct {
	hostsFile, configFile string
	// servers replace the system's or, as a fallback, stand in if it has none.
	servers    []string
	asFallback bool
	tcp        bool
	noSearch   bool
	timeout    time.Duration
	tries      int
	control    socket.Control
}

func newClient() *client {
	return &client{hostsFile: "/etc/hosts", configFile: "/etc/resolv.conf", timeout: 5 * time.Second, tries: 4}
}

func (c *client) lookup(ctx context.Context, name string, v version) (answer, error) {
	if addresses, listed := c.fromHostsFile(name, v); listed {
		return answer{addresses: addresses}, nil
	}
	if isLocalhost(name) {
		if v == ipv4 {
			return answer{addresses: []netip.Addr{ipv4Loopback()}}, nil
		}
		return answer{addresses: []netip.Addr{netip.IPv6Loopback()}}, nil
	}
	servers, names := c.plan(name)
	if len(servers) == 0 {
		return answer{}, fmt.Errorf("%s lists no name server", c.configFile)
	}
	for _, candidate := range names {
		reply, err := c.ask(ctx, servers, candidate, v)
		if err != nil {
			return answer{}, err
		}
		if found := addressesIn(reply, v); found.addresses != nil {
			return found, nil
		}
	}
	return answer{}, nil
}

// fromHostsFile also reports whether the name is listed at all: if so, DNS has no say.
func (c *client) fromHostsFile(name string, v version) (addresses []netip.Addr, listed bool) {
	hosts, _ := os.ReadFile(c.hostsFile) // A missing file lists nothing.
	name = strings.TrimSuffix(name, ".")
	for line := range strings.Lines(string(hosts)) {
		line, _, _ = strings.Cut(line, "#")
		words := strings.Fields(line)
		for i := 1; i < len(words); i++ {
			if !strings.EqualFold(strings.TrimSuffix(words[i], "."), name) {
				continue
			}
			if address, err := netip.ParseAddr(words[0]); err == nil {
				listed = true
				if address.Is4() == (v == ipv4) {
					addresses = append(addresses, address)
				}
			}
		}
	}
	return addresses, listed
}

// plan returns the servers to ask, and the full names to try in turn.
func (c *client) plan(name string) (servers, names []string) {
	system, err := wire.ClientConfigFromFile(c.configFile)
	if err != nil {
		system = new(wire.ClientConfig)
	}
	if c.noSearch {
		system.Search = nil
	}
	if len(c.servers) == 0 || c.asFallback {
		for _, server := range system.Servers {
			servers = append(servers, net.JoinHostPort(server, system.Port))
		}
	}
	if len(servers) == 0 {
		servers = c.servers
	}
	return servers, system.NameList(name)
}

// ask returns the first reply that says what the name has, or that it does not exist.
func (c *client) ask(ctx context.Context, servers []string, name string, v version) (reply *wire.Msg, err error) {
	recordType := wire.TypeA
	if v == ipv6 {
		recordType = wire.TypeAAAA
	}
	for range c.tries {
		for _, server := range servers {
			query := new(wire.Msg).SetQuestion(name, recordType).SetEdns0(udpSize, false)
			reply, err = c.exchange(ctx, server, query, c.tcp)
			if err == nil && reply.Rcode == wire.RcodeFormatError {
				query.Extra = nil // The server predates EDNS.
				reply, err = c.exchange(ctx, server, query, c.tcp)
			}
			if err == nil && reply.Truncated {
				reply, err = c.exchange(ctx, server, query, true)
			}
			if err == nil {
				err = checkReply(query, reply)
			}
			if err == nil || ctx.Err() != nil {
				return reply, err
			}
			err = fmt.Errorf("name server %s: %w", server, err)
		}
	}
	return nil, err
}

func (c *client) exchange(ctx context.Context, server string, query *wire.Msg, tcp bool) (*wire.Msg, error) {
	transport := wire.Client{Net: "udp", Timeout: c.timeout, Dialer: &net.Dialer{Timeout: c.timeout, Control: c.control}}
	if tcp {
		transport.Net = "tcp"
	}
	conn, err := transport.DialContext(ctx, server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	// The library heeds a context's deadline, but not its cancellation.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	reply, _, err := transport.ExchangeWithConnContext(ctx, query, conn)
	return reply, err
}

func checkReply(query, reply *wire.Msg) error {
	if reply.Rcode != wire.RcodeSuccess && reply.Rcode != wire.RcodeNameError {
		return fmt.Errorf("it answered %s", wire.RcodeToString[reply.Rcode])
	}
	asked := query.Question[0]
	if !reply.Response || len(reply.Question) != 1 || reply.Question[0].Qtype != asked.Qtype ||
		!strings.EqualFold(reply.Question[0].Name, asked.Name) {
		return errors.New("it answered another question")
	}
	return nil
}

// addressesIn takes the shortest TTL among the records, those of aliases included.
func addressesIn(reply *wire.Msg, v version) (found answer) {
	for i, record := range reply.Answer {
		if ttl := time.Duration(record.Header().Ttl) * time.Second; i == 0 || ttl < found.ttl {
			found.ttl = ttl
		}
		var ip net.IP
		switch record := record.(type) {
		case *wire.A:
			ip = record.A.To4()
		case *wire.AAAA:
			ip = record.AAAA
		}
		if address, ok := netip.AddrFromSlice(ip); ok && address.Is4() == (v == ipv4) {
			found.addresses = append(found.addresses, address.Unmap())
		}
	}
	return found
}

// Package dnsproxy answers DNS queries for the addresses of a mesh's services, and
// forwards all others. It needs the whole mesh, so it does not go with look-ups on demand.
package dnsproxy

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	maxTCPClients = 256
	// udpSize is what fits a packet on nearly any path.
	udpSize = 1232
)

// Options configure a [Server].
type Options struct {
	Directory *directory.Directory
	Resolvers Resolvers
	// Dial reaches a resolver by "udp" or "tcp". For UDP it must return a net.PacketConn, as net.Dialer does.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// StandIn, which may be nil, gives an address that takes the place of a name's own, or an invalid one.
	StandIn func(name string) (netip.Addr, error)
	// NoIPv6 leaves AAAA queries for mesh names without records.
	NoIPv6 bool
	// Timeout is for each resolver. Zero is 2 s.
	Timeout time.Duration
	// MaxForwards bounds the queries that await a resolver. More get SERVFAIL. Zero is 512.
	MaxForwards int
	Log         *slog.Logger
	Panics      *panics.Reporter
	// Stats gets requests, upstream_requests, upstream_failures and overflows.
	Stats stats.Scope
}

// Server is a DNS proxy.
type Server struct {
	opts  Options
	slots chan struct{}
	quiet logging.Throttle

	requests, forwards, failures, overflows *stats.Counter
}

// New returns a server that is yet to serve.
func New(opts Options) (*Server, error) {
	if len(opts.Resolvers.Servers) == 0 {
		return nil, errors.New("the DNS proxy has no resolver to forward to; name at least one")
	}
	opts.Timeout = cmp.Or(opts.Timeout, 2*time.Second)
	return &Server{
		opts: opts, slots: make(chan struct{}, cmp.Or(opts.MaxForwards, 512)),
		requests: opts.Stats.Counter("requests"), forwards: opts.Stats.Counter("upstream_requests"),
		failures: opts.Stats.Counter("upstream_failures"), overflows: opts.Stats.Counter("overflows"),
	}, nil
}

// Serve answers on both sockets until ctx ends or one fails. It closes them, and waits for
// all its work. It may be called for several pairs at once.
func (s *Server) Serve(ctx context.Context, udp net.PacketConn, tcp net.Listener) error {
	defer udp.Close()
	defer tcp.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	servers := []*dns.Server{{PacketConn: udp, UDPSize: dns.DefaultMsgSize}, {Listener: impatientListener{netutil.LimitListener(tcp, maxTCPClients)}}}
	failures := make([]error, len(servers))
	var running sync.WaitGroup
	for i, server := range servers {
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { s.handle(ctx, w, query, server.Listener != nil) })
		// A server cannot be shut down before it has started.
		server.NotifyStartedFunc = func() {
			running.Go(func() {
				<-ctx.Done()
				_ = server.Shutdown() // It fails only if the server is down already.
			})
		}
		running.Go(func() {
			defer cancel()
			failures[i] = server.ActivateAndServe()
		})
	}
	running.Wait()
	return errors.Join(failures...)
}

func (s *Server) handle(ctx context.Context, w dns.ResponseWriter, query *dns.Msg, overTCP bool) {
	defer s.opts.Panics.Recover(nil)
	s.requests.Inc()
	reply := s.answer(ctx, query, overTCP)
	limit := dns.MinMsgSize
	if overTCP {
		limit = dns.MaxMsgSize
	} else if edns := query.IsEdns0(); edns != nil {
		limit = min(int(edns.UDPSize()), udpSize)
	}
	reply.Truncate(limit)
	_ = w.WriteMsg(reply) // The client has left, or will ask again.
}

func (s *Server) answer(ctx context.Context, query *dns.Msg, overTCP bool) *dns.Msg {
	if len(query.Question) != 1 {
		return newReply(query, dns.RcodeFormatError)
	}
	question := query.Question[0]
	if question.Qclass == dns.ClassINET && (question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA) {
		if reply := s.answerFromMesh(query); reply != nil {
			return reply
		}
	}
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
	default:
		s.overflows.Inc()
		return newReply(query, dns.RcodeServerFailure)
	}
	s.forwards.Inc()
	reply, err := s.forward(ctx, query, overTCP)
	if err != nil {
		s.failures.Inc()
		if ctx.Err() == nil && s.quiet.Allow(time.Minute) {
			s.opts.Log.Warn("no DNS resolver answers", "error", err.Error())
		}
		return newReply(query, dns.RcodeServerFailure)
	}
	reply.Id = query.Id
	return reply
}

func newReply(query *dns.Msg, code int) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, code)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		reply.SetEdns0(udpSize, false)
	}
	return reply
}

// impatientListener bounds each write, which the library does not. A client that never
// reads would otherwise hold its place, and shutdown, for good.
type impatientListener struct{ net.Listener }

func (l impatientListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return impatientConn{conn}, nil
}

type impatientConn struct{ net.Conn }

func (c impatientConn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(2 * time.Second)) // It fails only where the write does.
	n, err := c.Conn.Write(p)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

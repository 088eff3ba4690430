// Package sds runs Sendling's token server, which keeps secrets fresh and hands them over SDS and
// HTTP to the callers that are allowed to have them. docs/token-server.md describes its file.
package sds

import (
	"cmp"
	"io"
	"log/slog"
	"net"
	"slices"

	"github.com/sendling/sendling/internal/tokenserver"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
)

// Options are what a server may use of its program. The zero value gives it nothing.
type Options struct {
	// Logger receives the server's own log.
	Logger *slog.Logger
	// Audit gets one line of JSON for each grant or refusal. No caller waits for it: lines are
	// queued, and lost once it is 16 MiB behind.
	Audit io.Writer
	// LookupEnv reads environment variables for sources, as os.LookupEnv does.
	LookupEnv func(name string) (string, bool)
}

func (o Options) complete() tokenserver.Options {
	if o.LookupEnv == nil {
		o.LookupEnv = func(string) (string, bool) { return "", false }
	}
	if o.Audit == nil {
		o.Audit = io.Discard
	}
	return tokenserver.Options{Log: cmp.Or(o.Logger, slog.New(slog.DiscardHandler)), Audit: o.Audit, LookupEnv: o.LookupEnv}
}

// Validate returns the mistakes in a configuration file, each with its line. It binds, fetches and runs nothing.
func Validate(path string, opts Options) error {
	file, err := tokenserver.Read(path)
	if err != nil {
		return err
	}
	return tokenserver.Check(file, opts.complete())
}

// Server is a running token server. It is safe for concurrent use.
type Server struct{ server *tokenserver.Server }

// Start serves a configuration file, and reloads it whenever it changes. It returns once the
// listeners are bound, without waiting for any source.
func Start(path string, opts Options) (*Server, error) {
	file, err := tokenserver.Read(path)
	if err != nil {
		return nil, err
	}
	server, err := tokenserver.Start(file, opts.complete())
	if err != nil {
		return nil, err
	}
	return &Server{server}, nil
}

// Addrs returns where SDS is served, in the order of the file.
func (s *Server) Addrs() []net.Addr { return slices.Clone(s.server.Addrs(endpoint.SDS)) }

// HTTPAddrs returns where tokens are served over HTTP, in the order of the file.
func (s *Server) HTTPAddrs() []net.Addr { return slices.Clone(s.server.Addrs(endpoint.HTTP)) }

// AdminAddr returns where readiness and metrics are served, or nil.
func (s *Server) AdminAddr() net.Addr {
	if addrs := s.server.Addrs(endpoint.Admin); len(addrs) > 0 {
		return addrs[0]
	}
	return nil
}

// Reload reads the file again. After an error, which is logged too, the old configuration stays.
func (s *Server) Reload() error { return s.server.Reload() }

// Close stops the server, and waits for that. Clients keep the secrets that they have.
func (s *Server) Close() { s.server.Close() }

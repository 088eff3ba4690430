package tokenserver

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
	"github.com/sendling/sendling/internal/tokenserver/metadata"
)

const (
	// shutdownGrace is for clients that do not read their last response.
	shutdownGrace  = time.Second
	httpTimeout    = 30 * time.Second
	maxHeaderBytes = 64 << 10
	// spareConnections is what a listener takes beyond one for each stream, for those that are idle or new.
	spareConnections = 1000
)

func (s *Server) listen(e endpoint.Endpoint) error {
	l, err := e.Listen()
	if err != nil {
		return err
	}
	s.addrs[e.Protocol] = append(s.addrs[e.Protocol], l.Addr())
	var serve func(net.Listener) error
	switch e.Protocol {
	case endpoint.SDS:
		server := s.sds.NewServer(e, s.tlsConfig(e))
		serve = server.Serve
		s.stops = append(s.stops, func() {
			defer time.AfterFunc(shutdownGrace, server.Stop).Stop()
			server.GracefulStop()
		})
	case endpoint.HTTP:
		serve = s.adoptHTTP(metadata.NewServer(s.door, e, s.tlsConfig(e)))
	case endpoint.Admin:
		pages := http.NewServeMux()
		pages.HandleFunc("GET /ready", s.serveReady)
		pages.HandleFunc("GET /metrics", s.serveMetrics)
		pages.HandleFunc("GET /stats/prometheus", s.serveMetrics)
		serve = s.adoptHTTP(&http.Server{Handler: pages})
	}
	s.tasks.Go(func() {
		defer l.Close()
		if err := serve(s.limit(l, e)); s.ctx.Err() == nil {
			s.env.Log.Error("a listener has stopped", "listener", e.String(), "error", err)
		}
	})
	s.env.Log.Info("listening", "protocol", string(e.Protocol), "address", l.Addr().String())
	return nil
}

// limit counts each listener apart, so that a flood on one leaves the others reachable.
func (s *Server) limit(l net.Listener, e endpoint.Endpoint) net.Listener {
	var warnings logging.Throttle
	return endpoint.Limit(l, func(open int64) bool {
		hasRoom := open < s.current.Load().policy.MaxCallers+spareConnections
		if !hasRoom && warnings.Allow(time.Minute) {
			s.env.Log.Warn("new connections are being closed, as too many are open; raise max_streams", "listener", e.String(), "open", open)
		}
		return hasRoom
	})
}

func (s *Server) adoptHTTP(server *http.Server) (serve func(net.Listener) error) {
	server.ReadTimeout, server.WriteTimeout, server.MaxHeaderBytes = httpTimeout, httpTimeout, maxHeaderBytes
	server.Handler = s.panics.Handler(server.Handler)
	server.ErrorLog = slog.NewLogLogger(s.env.Log.Handler(), slog.LevelDebug)
	server.BaseContext = func(net.Listener) context.Context { return s.ctx }
	s.stops = append(s.stops, func() {
		ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
	})
	if server.TLSConfig == nil {
		return server.Serve
	}
	return func(l net.Listener) error { return server.ServeTLS(l, "", "") }
}

// tlsConfig returns nil for an endpoint without TLS. A client's certificate is verified for each
// stream or request rather than here, since the verdict can change while a connection lasts.
func (s *Server) tlsConfig(e endpoint.Endpoint) *tls.Config {
	if !e.TLS {
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		ClientAuth: tls.RequestClientCert,
		// A resumed session would bring back a certificate that the client has replaced.
		SessionTicketsDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			value, err := s.current.Load().certificates[e].Need()
			if err != nil {
				return nil, err
			}
			return value.Certificate(), nil
		},
	}
}

func (s *Server) serveMetrics(w http.ResponseWriter, req *http.Request) {
	var stale int64
	for _, provider := range s.current.Load().policy.Verifier.Providers {
		if provider.KeysAreStale() {
			stale++
		}
	}
	s.scope().Gauge("key_sets_stale").Set(stale)
	admin.Metrics(&s.stats).ServeHTTP(w, req)
}

func (s *Server) serveReady(w http.ResponseWriter, _ *http.Request) {
	if lacks := s.current.Load().lacks(); len(lacks) > 0 && !s.wasReady.Load() {
		http.Error(w, "INITIALIZING\n"+strings.Join(lacks, "\n"), http.StatusServiceUnavailable)
		return
	}
	s.wasReady.Store(true)
	_, _ = io.WriteString(w, "LIVE\n")
}

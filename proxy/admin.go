package proxy

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/mesh/traffic"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// adminServer is the admin port of one proxy.
type adminServer struct {
	addr    net.Addr
	server  *http.Server
	serving sync.WaitGroup
}

func serveAdmin(p *Proxy, address listener.Address) (*adminServer, error) {
	bound, err := address.Listen()
	if err != nil {
		return nil, err
	}
	// Launchers read the file as soon as the log says that the proxy is ready.
	if path := p.commandLine.GetAdminAddressPath(); path != "" {
		if err := os.WriteFile(path, []byte(bound.Addr().String()), 0o644); err != nil {
			_ = bound.Close()
			return nil, fmt.Errorf("--admin-address-path: %w; name a writable file", err)
		}
	}
	log, handler := p.log.With("component", "admin"), admin.NewHandler(p.adminSource())
	a := &adminServer{addr: bound.Addr(), server: &http.Server{
		Handler: p.services.Panics.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "stats") {
				p.sampleGauges()
				p.statSinks.AdminRead()
			}
			handler.ServeHTTP(w, r)
		})),
		ConnState:         countConnections(p.stats.Root().Sub("listener.admin")),
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		WriteTimeout:      10 * time.Minute, // A profile may take five.
		IdleTimeout:       time.Hour,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}}
	log.Info("admin address: " + a.addr.String())
	a.serving.Go(func() { _ = a.server.Serve(bound) })
	a.serving.Go(func() { p.services.Activity.Run(p.life) })
	return a, nil
}

func (a *adminServer) close() {
	_ = a.server.Close()
	a.serving.Wait()
}

// countConnections also keeps the list of listeners' connections from being empty, which Envoy Gateway takes for an error.
func countConnections(scope stats.Scope) func(net.Conn, http.ConnState) {
	total, active := scope.Counter("downstream_cx_total"), scope.Gauge("downstream_cx_active")
	return func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			total.Inc()
			active.Add(1)
		case http.StateClosed:
			active.Add(-1)
		}
	}
}

func (p *Proxy) adminSource() admin.Source {
	return admin.Source{
		Stats:         &p.stats,
		Started:       p.started,
		Node:          p.services.Node,
		CommandLine:   p.commandLine,
		Allows:        p.adminAllows,
		State:         p.reportedState,
		Waiting:       p.missing,
		ConfigDump:    p.configDump,
		Notes:         p.services.Notes.List,
		Listeners:     p.boundListeners,
		Clusters:      p.clusters.Status,
		Certificates:  p.services.Secrets.Certificates,
		Runtime:       p.runtime.Page,
		Subscriptions: p.services.Discovery.Status,
		Lockouts:      p.services.Calls.Lockouts,
		Overview:      p.overview,
		Mesh:          p.meshPage(),
		Controls:      p.adminControls(),
	}
}

func (p *Proxy) meshPage() func() ([]byte, error) {
	if mesh, joined := extension.Find[*traffic.Mesh](&p.services); joined {
		return mesh.Dump
	}
	return nil
}

func (p *Proxy) adminControls() admin.Controls {
	log := p.log.With("component", "admin")
	return admin.Controls{
		Drain: func(drain admin.Drain) {
			log.Info("draining listeners", "graceful", drain.Graceful, "inboundonly", drain.InboundOnly, "skip_exit", drain.SkipExit)
			p.listeners.Drain(listener.DrainOptions(drain))
		},
		SetHealthCheckFailed: func(failed bool) {
			log.Info("health check overridden", "failed", failed)
			// The lock keeps the two alike when requests cross.
			p.services.Discovery.Update(func() {
				p.listeners.SetHealthCheckFailed(failed)
				p.healthCheckFailed.Store(failed)
			})
		},
		ModifyRuntime: p.runtime.Modify,
		ReopenLogs: func() {
			p.ReopenLogs()
			logging.Reopen(p.log)
		},
		Quit: func() {
			log.Info("shutting down", "cause", "/quitquitquit")
			p.Close()
		},
		LogLevels: logging.LevelsOf(p.log),
	}
}

func (p *Proxy) boundListeners() (bound []admin.Listener) {
	for _, l := range p.listeners.Bound() {
		bound = append(bound, admin.Listener(l))
	}
	return bound
}

// sampleGauges updates the gauges that only matter when someone reads them.
func (p *Proxy) sampleGauges() {
	state, memory := p.reportedState(), admin.Memory()
	var live int64
	if state == admin.Live {
		live = 1
	}
	server := p.stats.Root().Sub("server")
	server.Gauge("state").Set(int64(state.Proto()))
	server.Gauge("live").Set(live)
	server.Gauge("uptime").Set(int64(time.Since(p.started).Seconds()))
	server.Gauge("concurrency").Set(int64(runtime.GOMAXPROCS(0)))
	server.Gauge("goroutines").Set(int64(runtime.NumGoroutine()))
	server.Gauge("memory_allocated").Set(int64(memory.GetAllocated()))
	server.Gauge("memory_heap_size").Set(int64(memory.GetHeapSize()))
	server.Gauge("memory_physical_size").Set(int64(memory.GetTotalPhysicalBytes()))
	p.sampleCredentials(server)
}

// sampleCredentials updates the gauges that alerts on keys and secrets read.
func (p *Proxy) sampleCredentials(server stats.Scope) {
	var stale, missing int64
	for _, keys := range p.services.KeySets.Overview() {
		if keys.Err != nil {
			stale++
		}
	}
	server.Gauge("key_sets_stale").Set(stale)
	for _, held := range p.services.Secrets.Overview() {
		if !held.Held {
			missing++
		}
	}
	server.Gauge("secrets_missing").Set(missing)
	p.services.Secrets.SampleExpiries()
}

func (p *Proxy) setState(state admin.State) { p.state.Store(uint32(state)) }

// reportedState has a proxy that fails its health checks draining, though it could serve again.
func (p *Proxy) reportedState() admin.State {
	state := admin.State(p.state.Load())
	if state == admin.Live && p.healthCheckFailed.Load() {
		return admin.Draining
	}
	return state
}

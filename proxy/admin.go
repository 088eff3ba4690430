package proxy

import (
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/listener"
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
	handler := admin.NewHandler(admin.Source{
		Stats:      &p.stats,
		State:      func() admin.State { return admin.State(p.state.Load()) },
		Waiting:    p.missing,
		ConfigDump: p.configDump,
		Notes:      p.services.Notes.List,
		Listeners:  p.boundListeners,
	})
	a := &adminServer{addr: bound.Addr(), server: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			p.sampleGauges()
			handler.ServeHTTP(w, r)
		}),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Hour,
		ErrorLog:          slog.NewLogLogger(p.log.With("component", "admin").Handler(), slog.LevelDebug),
	}}
	p.log.Info("admin address: " + a.addr.String())
	a.serving.Go(func() { _ = a.server.Serve(bound) })
	return a, nil
}

func (a *adminServer) close() {
	_ = a.server.Close()
	a.serving.Wait()
}

func (p *Proxy) boundListeners() (bound []admin.Listener) {
	for _, l := range p.listeners.Bound() {
		bound = append(bound, admin.Listener(l))
	}
	return bound
}

// sampleGauges updates the gauges that only matter when someone reads them.
func (p *Proxy) sampleGauges() {
	server := p.stats.Root().Sub("server")
	server.Gauge("uptime").Set(int64(time.Since(p.started).Seconds()))
	server.Gauge("concurrency").Set(int64(runtime.GOMAXPROCS(0)))
}

func (p *Proxy) setState(state admin.State) {
	envoyState := map[admin.State]int64{admin.Live: 0, admin.Draining: 1, admin.PreInitializing: 2, admin.Initializing: 3}
	var live int64
	if state == admin.Live {
		live = 1
	}
	server := p.stats.Root().Sub("server")
	server.Gauge("state").Set(envoyState[state])
	server.Gauge("live").Set(live)
	p.state.Store(uint32(state))
}

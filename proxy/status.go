package proxy

import (
	"fmt"
	"log/slog"
	"net/http"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	bootstrapv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/listener"
)

// statusPort serves one page of the admin port to other hosts.
type statusPort struct {
	name       string
	at         compile.Path
	address    listener.Address
	newHandler func(admin.Source) http.Handler
	// running is nil until the port is bound.
	running *adminServer
}

type statusPorts []*statusPort

func (p *Proxy) compileStatusPorts(s compile.Scope, extensions []*corev3.TypedExtensionConfig) {
	defined := false
	for i, extension := range extensions {
		at, cfg := s.Index(i).Field("typed_config"), new(bootstrapv1.StatusPorts)
		if !extension.GetTypedConfig().MessageIs(cfg) || !compile.Unpack(at, extension.GetTypedConfig(), cfg) {
			continue
		}
		if defined {
			at.Fail("this extension is configured twice", "merge the two")
		}
		defined = true
		p.addStatusPort(at, "readiness", cfg.GetReadiness(), admin.NewReadinessHandler)
		p.addStatusPort(at, "metrics", cfg.GetMetrics(), p.newMetricsHandler)
	}
}

// addStatusPort takes the address, which may be nil, of the field of s that has the port's name.
func (p *Proxy) addStatusPort(s compile.Scope, name string, address *corev3.Address, newHandler func(admin.Source) http.Handler) {
	if address == nil {
		return
	}
	port := &statusPort{name: name, at: s.Field(name).Path(), address: listener.CompileAddress(s.Field(name), address), newHandler: newHandler}
	if p.options.listeners.FreePorts {
		port.address = port.address.OnFreePort()
	}
	p.statusPorts = append(p.statusPorts, port)
}

func (p *Proxy) newMetricsHandler(source admin.Source) http.Handler {
	handler := admin.NewMetricsHandler(source)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.sampleGauges()
		handler.ServeHTTP(w, r)
	})
}

func (p *Proxy) serveStatusPorts() error {
	log := p.log.With("component", "admin")
	for _, port := range p.statusPorts {
		bound, err := port.address.Listen()
		if err != nil {
			return fmt.Errorf("%s: %w", p.bootstrap.Locate(string(port.at)), err)
		}
		port.running = &adminServer{addr: bound.Addr(), server: &http.Server{
			Handler:     p.services.Panics.Handler(port.newHandler(p.adminSource())),
			ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10,
			ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		}}
		log.Info(port.name + " address: " + bound.Addr().String())
		port.running.serving.Go(func() { _ = port.running.server.Serve(bound) })
	}
	return nil
}

func (ports statusPorts) close() {
	for _, port := range ports {
		if port.running != nil {
			port.running.close()
		}
	}
}

package tokenserver

import (
	"context"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/kinds"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/spool"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/discovery"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
)

// auditBacklog bounds the audit lines that wait for their reader.
const auditBacklog = 16 << 20

// Options are what a server needs of its program. All are required.
type Options struct {
	Log       *slog.Logger
	Audit     io.Writer
	LookupEnv func(name string) (string, bool)
}

// Server is a running token server.
type Server struct {
	env    compile.Env
	stats  stats.Store
	files  *filewatch.Watcher
	pool   *source.Pool
	audit  *spool.Writer
	panics *panics.Reporter
	door   *access.Door
	sds    *discovery.Service

	ctx     context.Context
	cancel  context.CancelFunc
	tasks   sync.WaitGroup
	closing sync.Once

	addrs map[endpoint.Protocol][]net.Addr
	// stops end the listeners, and wait for their requests.
	stops []func()

	// reloading is held to replace current.
	reloading sync.Mutex
	current   atomic.Pointer[generation]
	// wasReady keeps one source's outage from taking every replica out of service.
	wasReady atomic.Bool

	reloads, reloadFailures *stats.Counter
	stale                   *stats.Gauge
}

func newServer(opts Options) *Server {
	s := &Server{
		env:   compile.Env{Log: opts.Log, LookupEnv: opts.LookupEnv},
		files: filewatch.New(opts.Log), addrs: make(map[endpoint.Protocol][]net.Addr),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.pool = source.NewPool(source.Options{Log: opts.Log, Stats: s.stats.Root(), Files: s.files, Drivers: kinds.Drivers()})
	s.panics = panics.NewReporter(s.env.Log, s.scope().Counter("bug_failures").Inc)
	logging.CountDropped(s.env.Log, s.scope().Counter("dropped_log_lines").Inc)
	lost, warnings := s.scope().Counter("audit_failures"), new(logging.Throttle)
	s.audit = spool.New(opts.Audit, auditBacklog, func(err error) {
		if lost.Inc(); warnings.Allow(time.Minute) {
			opts.Log.Error("audit lines are being lost", "error", err.Error())
		}
	})
	// Anyone can cause a refusal, and must not be able to push grants out of the log by that.
	s.door = access.NewDoor(s.audit, s.audit.Lesser(), s.scope())
	s.reloads, s.reloadFailures, s.stale = s.scope().Counter("reloads"), s.scope().Counter("reload_failures"), s.scope().Gauge("config_stale")
	return s
}

func (s *Server) scope() stats.Scope { return s.stats.Root().Sub("token_server") }

// Check returns the mistakes in a file. It binds, fetches and runs nothing.
func Check(f *File, opts Options) error {
	s := newServer(opts)
	defer s.Close()
	g, err := compileFile(f, s.pool, s.env, nil)
	s.current.Store(g)
	return err
}

// Start binds the listeners and serves, following the file as it changes.
func Start(f *File, opts Options) (*Server, error) {
	s := newServer(opts)
	if err := s.start(f); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Server) start(f *File) error {
	g, err := compileFile(f, s.pool, s.env, nil)
	if err != nil {
		return err
	}
	s.current.Store(g)
	s.door.Enforce(g.policy)
	if s.sds, err = discovery.NewService(s.door, s.env.Log, s.panics, s.scope(), s.ctx.Done()); err != nil {
		return err
	}
	for _, e := range g.endpoints {
		if err := s.listen(e); err != nil {
			return err
		}
	}
	if err := g.resource.Start(); err != nil {
		return err
	}
	s.tasks.Go(func() { s.followFile(f) })
	return nil
}

// Addrs returns where the listeners of a protocol are bound, in the order of the file.
func (s *Server) Addrs(protocol endpoint.Protocol) []net.Addr { return s.addrs[protocol] }

// Close stops the server and waits for that. Clients keep what they have.
func (s *Server) Close() {
	s.closing.Do(func() {
		// Streams end before sources do, so that none takes the shutdown for a withdrawal.
		s.cancel()
		for _, stop := range s.stops {
			s.tasks.Go(stop)
		}
		s.tasks.Wait()
		if s.sds != nil {
			s.sds.Wait()
		}
		s.reloading.Lock()
		defer s.reloading.Unlock()
		if g := s.current.Load(); g != nil {
			g.release()
		}
		s.pool.Close()
		s.files.Close()
		s.audit.Close()
	})
}

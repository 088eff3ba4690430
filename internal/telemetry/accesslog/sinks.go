// Package accesslog writes access logs. A request never waits for one: its line goes to a
// bounded buffer, and is dropped and counted if that is full.
package accesslog

import (
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	stdoutPath = "/dev/stdout"
	stderrPath = "/dev/stderr"

	// closeTimeout is how long Close waits for destinations that take no more.
	closeTimeout = 2 * time.Second
)

// Sinks holds the open logs of one proxy. Loggers with one path share one sink.
type Sinks struct {
	// Panics must be set before a log is compiled.
	Panics *panics.Reporter

	streams  map[string]io.Writer
	log      *slog.Logger
	counters counters
	root     stats.Scope
	// dialer is nil before UseGRPC.
	dialer *controlplane.Dialer
	node   *corev3.Node
	// sending counts the goroutines of gRPC streams and OTLP pipelines, released ones too.
	sending sync.WaitGroup
	// requestDurations counts the uses of %REQUEST_DURATION% that were ever compiled.
	requestDurations atomic.Uint64
	// tokens is replaced under mu.
	tokens atomic.Pointer[format.TokenPlaces]

	mu        sync.Mutex
	closed    bool
	byPath    map[string]*sink
	byKey     map[streamKey]*stream
	pipelines map[string]*pipeline
	// running also holds the sinks that were released and are still flushing.
	running map[*sink]struct{}
}

// counters count lines, apart from reopenFailed.
type counters struct {
	completed, failed, dropped, reopenFailed *stats.Counter
}

// NewSinks returns sinks that open nothing until a logger's resource is started.
// Each writer is given whole lines, from one goroutine.
func NewSinks(stdout, stderr io.Writer, log *slog.Logger, root stats.Scope) *Sinks {
	scope := root.Sub("filesystem")
	return &Sinks{
		streams: map[string]io.Writer{stdoutPath: stdout, stderrPath: stderr},
		log:     log,
		counters: counters{
			completed:    scope.Counter("write_completed"),
			failed:       scope.Counter("write_failed"),
			dropped:      scope.Counter("write_dropped"),
			reopenFailed: scope.Counter("reopen_failed"),
		},
		root:      root,
		byKey:     make(map[streamKey]*stream),
		pipelines: make(map[string]*pipeline),
		byPath:    make(map[string]*sink),
		running:   make(map[*sink]struct{}),
	}
}

// Reopen sends later lines to whatever file now has each log's path, as log rotation
// needs. A log that cannot be opened again keeps its old file.
func (ss *Sinks) Reopen() {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	for _, k := range ss.byPath {
		k.reopen()
	}
}

// Close flushes and closes every log. It gives up on any that is stalled.
func (ss *Sinks) Close() {
	ss.mu.Lock()
	ss.closed = true
	running := slices.Collect(maps.Keys(ss.running))
	for _, st := range ss.byKey {
		st.stop()
	}
	for _, p := range ss.pipelines {
		p.stop()
	}
	ss.mu.Unlock()

	for _, k := range running {
		k.stop()
	}
	deadline := time.Now().Add(closeTimeout)
	for _, k := range running {
		if !k.wait(deadline) {
			ss.log.Warn("access log is stalled, so its last lines are lost", "path", k.path)
		}
	}
	ss.sending.Wait()
}

// UseGRPC says how gRPC logs reach their servers, and who they say they are. It must come
// before one is compiled.
func (ss *Sinks) UseGRPC(dialer *controlplane.Dialer, node *corev3.Node) {
	ss.dialer, ss.node = dialer, node
}

func (ss *Sinks) acquire(path string) (*sink, error) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.closed {
		return nil, errors.New("the proxy is shutting down")
	}
	k := ss.byPath[path]
	if k == nil {
		var err error
		if k, err = ss.open(path); err != nil {
			return nil, err
		}
		ss.byPath[path], ss.running[k] = k, struct{}{}
		go func() {
			k.run()
			ss.mu.Lock()
			delete(ss.running, k)
			ss.mu.Unlock()
			close(k.done)
		}()
	}
	k.users++
	return k, nil
}

func (ss *Sinks) open(path string) (*sink, error) {
	k := newSink(path, ss.log, &ss.counters)
	if stream, ok := ss.streams[path]; ok {
		// A stream's sink stays until Close, so that two never write to it at once.
		k.stream, k.users = stream, 1
		return k, nil
	}
	file, err := openFile(path)
	k.file.Store(file)
	return k, err
}

func (ss *Sinks) release(k *sink) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if k.users--; k.users == 0 {
		delete(ss.byPath, k.path)
		k.stop()
	}
}

// openFile fails on a named pipe that has no reader, where a blocking open would hang.
func openFile(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o640)
}

package accesslog

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Clusters carries calls to access log servers.
type Clusters interface {
	controlplane.Clusters
	// Expect is RequireStatic, except that it allows for a cluster that CDS has yet to bring.
	Expect(s compile.Scope, name string)
}

// UseGRPC says how gRPC logs reach their servers, and who they say they are. It must come
// before one is compiled.
func (ss *Sinks) UseGRPC(clusters Clusters, files *filewatch.Watcher, node *corev3.Node) {
	ss.clusters, ss.files, ss.node = clusters, files, node
}

// server is one stream's way to an access log service. It holds nothing until it is called.
type server struct {
	*controlplane.Service
	// dialer is not the control plane's, so that a log server's refusal is no lock-out of the proxy.
	dialer *controlplane.Dialer
	// opened is signalled when a call has a connection. Until then, a call through a cluster
	// takes a message that it may never send.
	opened chan struct{}
	// direct is true for google_grpc, whose calls begin only once they have a connection.
	direct bool
}

// compileServer returns nil if cfg is refused.
func (ss *Sinks) compileServer(s compile.Scope, cfg *corev3.GrpcService) *server {
	srv := &server{opened: make(chan struct{}, 1), direct: cfg.GetGoogleGrpc() != nil}
	srv.dialer = controlplane.NewDialer(controlplane.Options{
		Log: ss.log, Stats: new(stats.Store).Root(), Clusters: logClusters{ss.clusters, srv.opened}, Files: ss.files,
	})
	if srv.Service = srv.dialer.GRPC(s, cfg); srv.Service == nil {
		return nil
	}
	return srv
}

// awaitOpen reports whether the call under way got a connection before it ended.
func (srv *server) awaitOpen(ended <-chan struct{}) bool {
	if srv.direct {
		return true
	}
	select {
	case <-srv.opened:
		return true
	case <-ended:
		return false
	}
}

// logClusters lets a cluster come late, and notices when a call's body is first asked for.
type logClusters struct {
	Clusters
	opened chan struct{}
}

func (c logClusters) RequireStatic(s compile.Scope, name string) { c.Expect(s, name) }

func (c logClusters) Handler(name string) message.Handler {
	return message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		req.Body = &noticedBody{Body: req.Body, asked: c.opened}
		return c.Clusters.Handler(name).RoundTrip(req)
	})
}

type noticedBody struct {
	message.Body
	asked chan struct{}
}

func (b *noticedBody) Next() ([]byte, error) {
	if b.asked != nil {
		signal(b.asked)
		b.asked = nil
	}
	return b.Body.Next()
}

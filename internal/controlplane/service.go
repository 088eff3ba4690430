package controlplane

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane/grpcconn"
	"github.com/sendling/sendling/internal/controlplane/retry"
	"github.com/sendling/sendling/internal/message"
)

// Service is a way to one server. It holds nothing but what its calls and sessions do,
// so it may outlive the resource that it was compiled for.
type Service struct {
	dialer *Dialer
	name   string
	// cluster is empty for google_grpc.
	cluster string
	conn    grpc.ClientConnInterface
	backOff backoff.Policy
	// own are the credentials that the GrpcService itself gives.
	own []ownCredential

	mu       sync.Mutex
	sessions map[*Session]bool
}

// GRPC returns nil if cfg cannot be used, which it reports at s.
func (d *Dialer) GRPC(s compile.Scope, cfg *corev3.GrpcService) *Service {
	var service *Service
	switch {
	case cfg.GetEnvoyGrpc() != nil:
		service = d.compileEnvoyGRPC(s, cfg)
	case cfg.GetGoogleGrpc() != nil:
		service = d.compileGoogleGRPC(s, cfg)
	}
	switch timeout := cfg.GetTimeout().AsDuration(); {
	case service == nil:
		// The walk has refused a missing target.
		return nil
	case !d.callouts && cfg.GetTimeout() != nil:
		s.Field("timeout").Harmless("a stream has no deadline, as in Envoy")
	case timeout > 0:
		service.conn = boundedConn{service.conn, timeout}
	}
	switch at := s.Field("retry_policy"); {
	case cfg.GetRetryPolicy() == nil:
	case !d.callouts:
		at.Harmless("a stream is always reopened, after the back-off in envoy_grpc.retry_policy")
	case cfg.GetGoogleGrpc() != nil:
		at.Harmless("only envoy_grpc retries calls, as in Envoy")
	}
	return service
}

// HTTP returns the service behind a cluster, whose name stands at s.
func (d *Dialer) HTTP(s compile.Scope, cluster string) *Service {
	d.opts.Clusters.RequireStatic(s, cluster)
	if cluster != "" {
		s.Need(cluster)
		if !d.callouts {
			d.demands.addCluster(cluster)
		}
	}
	service := d.newService(fmt.Sprintf("cluster %q", cluster))
	service.cluster = cluster
	return service
}

func (d *Dialer) newService(name string) *Service {
	return &Service{
		dialer:   d,
		name:     name,
		backOff:  backoff.Policy{Base: 500 * time.Millisecond, Max: 30 * time.Second},
		sessions: make(map[*Session]bool),
	}
}

func (d *Dialer) compileEnvoyGRPC(s compile.Scope, cfg *corev3.GrpcService) *Service {
	target, at := cfg.GetEnvoyGrpc(), s.Field("envoy_grpc")
	service := d.HTTP(at.Field("cluster_name"), target.GetClusterName())
	opts := grpcconn.Options{
		Cluster:        service.cluster,
		Authority:      cmp.Or(target.GetAuthority(), service.cluster),
		MaxMessageSize: int64(target.GetMaxReceiveMessageLength().GetValue()),
		OnSent:         service.callSent,
	}
	if !target.GetSkipEnvoyHeaders() {
		opts.Header.Add("x-envoy-internal", "true")
	}
	metadata := compileMetadata(s.Field("initial_metadata"), cfg.GetInitialMetadata())
	for _, entry := range metadata {
		opts.Header.SetField(grpcconn.MetadataField(entry.key, entry.value))
	}
	service.own = credentialsAmong(metadata)
	service.backOff = compileBackOff(at.Field("retry_policy"), target.GetRetryPolicy(), service.backOff)
	var handler message.Handler = message.HandlerFunc(service.send)
	if d.callouts {
		handler = retry.Around(s.Field("retry_policy"), cfg.GetRetryPolicy(), "", handler)
	}
	service.conn = grpcconn.New(handler, opts)
	return service
}

func compileBackOff(s compile.Scope, cfg *corev3.RetryPolicy, fallback backoff.Policy) backoff.Policy {
	if cfg.GetNumRetries() != nil {
		s.Field("num_retries").Harmless("a discovery stream is reopened without limit, as in Envoy")
	}
	if cfg.GetRetryOn() != "" {
		s.Field("retry_on").Harmless("a discovery stream is reopened whatever ended it")
	}
	return retry.BackOff(s, cfg, fallback)
}

// String says where the server is, as in `cluster "xds"`.
func (s *Service) String() string { return s.name }

// Conn makes the calls of a gRPC service. Each call takes the credentials that are current.
// Metadata in a call's context takes the place of initial_metadata of the same key.
func (s *Service) Conn() grpc.ClientConnInterface { return s.conn }

// Handler carries the requests of an HTTP service. It turns status 401 or 403 into an
// error, which [Session.Retry] takes for a lock-out.
func (s *Service) Handler() message.Handler {
	return message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		resp, err := s.send(req)
		if err != nil || (resp.Status != 401 && resp.Status != 403) {
			return resp, err
		}
		defer resp.Close()
		return nil, httpRefusal(resp.Status)
	})
}

func (s *Service) send(req *message.Request) (*message.Response, error) {
	return s.dialer.opts.Clusters.Handler(s.cluster).RoundTrip(req)
}

// callSent tells every session, since a call does not say whose it is. They share one way
// to the server, so if one has got through, the others under way have too.
func (s *Service) callSent() {
	s.mu.Lock()
	sessions := slices.Collect(maps.Keys(s.sessions))
	s.mu.Unlock()
	for _, session := range sessions {
		session.callSent()
	}
}

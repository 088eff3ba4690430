// Package discovery serves secrets by SDS and ADS: state-of-the-world, delta and fetch.
package discovery

import (
	"context"
	"crypto/tls"
	"log/slog"
	"slices"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
)

const (
	// maxRequestSize has room for the list of extensions in Envoy's node.
	maxRequestSize          = 1 << 20
	maxHeaderSize           = 64 << 10
	maxStreamsPerConnection = 10_000
	handshakeTimeout        = 10 * time.Second
	// verdictLife is how long a call's admission stands for a request that is yet to come.
	verdictLife = 10 * time.Second
)

// Service answers the streams of every listener.
type Service struct {
	// This stands in for FetchSecrets, which NewServer routes to fetch.
	secretv3.UnimplementedSecretDiscoveryServiceServer

	door     *access.Door
	log      *slog.Logger
	panics   *panics.Reporter
	empties  empties
	stopping <-chan struct{}
	// helpers are the goroutines that streams start.
	helpers sync.WaitGroup

	pushes, emptied, rejections *stats.Counter
	rejectionLog                logging.Throttle
}

// NewService returns a service whose streams end, with nothing withdrawn, when stopping is closed.
func NewService(door *access.Door, log *slog.Logger, reporter *panics.Reporter, scope stats.Scope, stopping <-chan struct{}) (*Service, error) {
	empties, err := newEmpties()
	return &Service{
		door: door, log: log, panics: reporter, empties: empties, stopping: stopping,
		pushes: scope.Counter("pushes"), emptied: scope.Counter("withdrawals"), rejections: scope.Counter("rejections"),
	}, err
}

// Wait returns when nothing of the service runs. Its servers must have stopped.
func (s *Service) Wait() { s.helpers.Wait() }

// NewServer returns the server of one endpoint. secured is nil unless that has TLS.
func (s *Service) NewServer(at endpoint.Endpoint, secured *tls.Config) *grpc.Server {
	transport := insecure.NewCredentials()
	if secured != nil {
		transport = credentials.NewTLS(secured)
	}
	server := grpc.NewServer(
		grpc.Creds(attesting{transport, at}), grpc.ConnectionTimeout(handshakeTimeout), grpc.WaitForHandlers(true),
		grpc.MaxRecvMsgSize(maxRequestSize), grpc.MaxHeaderListSize(maxHeaderSize), grpc.MaxConcurrentStreams(maxStreamsPerConnection),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: time.Minute, Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	)
	// The generated handler would wait for a whole request first, and so outside max_streams.
	sds := secretv3.SecretDiscoveryService_ServiceDesc
	sds.Methods = []grpc.MethodDesc{{
		MethodName: "FetchSecrets",
		Handler: func(_ any, ctx context.Context, read func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return s.fetch(ctx, func(req *discoveryv3.DiscoveryRequest) error { return read(req) })
		},
	}}
	server.RegisterService(&sds, s)
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, s)
	return server
}

// StreamSecrets implements SDS.
func (s *Service) StreamSecrets(stream secretv3.SecretDiscoveryService_StreamSecretsServer) error {
	return serveStream(stream.Context(), s, worldWire{stream}, false)
}

// DeltaSecrets implements SDS.
func (s *Service) DeltaSecrets(stream secretv3.SecretDiscoveryService_DeltaSecretsServer) error {
	return serveStream(stream.Context(), s, deltaWire{stream}, false)
}

// StreamAggregatedResources implements ADS. Requests for other types get no answer.
func (s *Service) StreamAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_StreamAggregatedResourcesServer) error {
	return serveStream(stream.Context(), s, worldWire{stream}, true)
}

// DeltaAggregatedResources implements ADS. Requests for other types get no answer.
func (s *Service) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	return serveStream(stream.Context(), s, deltaWire{stream}, true)
}

// fetch is SDS's FetchSecrets. It reads the request only of a caller who has been let in.
func (s *Service) fetch(ctx context.Context, read func(*discoveryv3.DiscoveryRequest) error) (_ *discoveryv3.DiscoveryResponse, err error) {
	defer s.panics.Recover(func(error) { err = errPanicked })
	v, err := s.admit(ctx)
	if v != nil {
		defer v.caller.Leave()
	}
	if err != nil {
		return nil, err
	}
	req, admitted := new(discoveryv3.DiscoveryRequest), time.Now()
	if err := read(req); err != nil {
		return nil, err
	}
	// Or a call that is kept open would outlast the revocation of its certificate or token.
	if time.Since(admitted) > verdictLife {
		return nil, status.Errorf(codes.DeadlineExceeded, "the request came more than %v after the start of its call; call again", verdictLife)
	}
	if err := checkType(req.GetTypeUrl()); err != nil {
		return nil, err
	}
	all := newSubscriptions(v.caller, s.empties)
	defer all.close()
	if _, err := (worldWire{}).subscribe(all, req); err != nil {
		return nil, err
	}
	all.authorise(true)
	if err := s.awaitSources(ctx, v, all); err != nil {
		return nil, err
	}
	emptied, values := all.withdrawals(source.Text, source.Bundle, source.Certificate), all.values()
	s.emptied.Add(uint64(len(emptied)))
	s.pushes.Add(uint64(len(values)))
	// A name that has changed its kind is in both lists, and may appear only once.
	emptied = slices.DeleteFunc(emptied, func(u update) bool { return all.byName[u.name].sent != nil })
	withTTL := worldWire{}.ttlSupported(req.GetNode().GetClientFeatures())
	return worldResponse(all, response{updates: append(values, emptied...), withTTL: withTTL}), nil
}

func (s *Service) awaitSources(ctx context.Context, v *visit, all *subscriptions) error {
	for limit := time.After(access.Patience); v.caller.IsSuperseded() || all.any((*subscription).pending) && limit != nil; {
		select {
		case <-all.changed:
		case <-limit:
			limit = nil
		case <-v.caller.Superseded():
			if err := v.caller.Verify(ctx); err != nil {
				return v.explain(err)
			}
			all.authorise(true)
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		case <-s.stopping:
			return errStopping
		}
	}
	if v.expired() {
		return v.lapse()
	}
	return nil
}

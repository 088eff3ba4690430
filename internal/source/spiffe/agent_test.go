package spiffe_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// agent is a Workload API that enforces the documented request.
type agent struct {
	workload.UnimplementedSpiffeWorkloadAPIServer
	t      *testing.T
	socket string
	key    *ecdsa.PrivateKey
	server *grpc.Server

	mu      sync.Mutex
	state   agentState
	changed chan struct{}
}

type agentState struct {
	// refusal, if set, ends every call.
	refusal error
	// silent leaves a stream without a message.
	silent bool
	// ids may have JWT-SVIDs, which last for life. With ignoresID, the first is given whichever is asked for.
	ids       []string
	life      time.Duration
	ignoresID bool
	svids     []*workload.X509SVID
	roots     map[string][]byte
	keys      map[string][]byte
}

var errUnregistered = status.Error(codes.PermissionDenied, "no identity issued")

func startAgent(t *testing.T, state agentState) *agent {
	folder := must(os.MkdirTemp("", "spiffe"))(t) //nolint:usetesting // The paths of t.TempDir can be too long for a socket.
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	a := &agent{t: t, socket: filepath.Join(folder, "agent.sock"), state: state, changed: make(chan struct{})}
	a.key = must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	a.start()
	return a
}

func (a *agent) start() { a.serve(must(net.Listen("unix", a.socket))(a.t)) }

func (a *agent) serve(l net.Listener) {
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	workload.RegisterSpiffeWorkloadAPIServer(server, a)
	go func() { _ = server.Serve(l) }()
	a.t.Cleanup(server.Stop)
	a.server = server
}

func (a *agent) set(state agentState) {
	a.mu.Lock()
	defer a.mu.Unlock()
	close(a.changed)
	a.state, a.changed = state, make(chan struct{})
}

func (a *agent) admit(ctx context.Context) (agentState, <-chan struct{}, error) {
	if !slices.Equal(metadata.ValueFromIncomingContext(ctx, "workload.spiffe.io"), []string{"true"}) {
		return agentState{}, nil, status.Error(codes.InvalidArgument, "security header missing from request")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state, a.changed, a.state.refusal
}

func (a *agent) FetchJWTSVID(ctx context.Context, req *workload.JWTSVIDRequest) (*workload.JWTSVIDResponse, error) {
	state, _, err := a.admit(ctx)
	if err != nil {
		return nil, err
	}
	if len(req.GetAudience()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "audience must be specified")
	}
	reply := new(workload.JWTSVIDResponse)
	for _, id := range state.ids {
		if req.GetSpiffeId() != "" && req.GetSpiffeId() != id && !state.ignoresID {
			continue
		}
		token := jwt.NewWithClaims(jwt.SigningMethodES256, jwt.RegisteredClaims{
			Subject: id, Audience: req.GetAudience(), ExpiresAt: jwt.NewNumericDate(time.Now().Add(state.life)),
		})
		token.Header["kid"] = "one"
		signed, err := token.SignedString(a.key)
		if err != nil {
			return nil, err
		}
		reply.Svids = append(reply.Svids, &workload.JWTSVID{SpiffeId: id, Svid: signed})
	}
	if len(reply.Svids) == 0 {
		return nil, errUnregistered
	}
	return reply, nil
}

func push[Reply any](a *agent, stream grpc.ServerStreamingServer[Reply], reply func(agentState) *Reply) error {
	for {
		state, changed, err := a.admit(stream.Context())
		if err != nil {
			return err
		}
		if state.silent {
			<-stream.Context().Done()
			return nil
		}
		if err := stream.Send(reply(state)); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (a *agent) FetchX509SVID(_ *workload.X509SVIDRequest, stream grpc.ServerStreamingServer[workload.X509SVIDResponse]) error {
	return push(a, stream, func(s agentState) *workload.X509SVIDResponse {
		return &workload.X509SVIDResponse{Svids: s.svids, FederatedBundles: s.roots}
	})
}

func (a *agent) FetchX509Bundles(_ *workload.X509BundlesRequest, stream grpc.ServerStreamingServer[workload.X509BundlesResponse]) error {
	return push(a, stream, func(s agentState) *workload.X509BundlesResponse {
		return &workload.X509BundlesResponse{Bundles: s.roots}
	})
}

func (a *agent) FetchJWTBundles(_ *workload.JWTBundlesRequest, stream grpc.ServerStreamingServer[workload.JWTBundlesResponse]) error {
	return push(a, stream, func(s agentState) *workload.JWTBundlesResponse { return &workload.JWTBundlesResponse{Bundles: s.keys} })
}

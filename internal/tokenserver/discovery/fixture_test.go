package discovery

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/catalog"
	"github.com/sendling/sendling/internal/tokenserver/grant"
	"github.com/sendling/sendling/internal/tokenserver/identity"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// rig is a service with the tokens a and b, for uid 1 and the service account pay/api.
type rig struct {
	*Service
	t       *testing.T
	set     *source.Set
	sinks   sync.Map
	log     xdstest.Log
	streams sync.WaitGroup
	// verdict stands in for the API server.
	verdict    atomic.Pointer[func(context.Context) error]
	maxCallers int64
	// panicked counts the panics that the test has not claimed.
	panicked atomic.Int64
}

func inRig(t *testing.T, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, maxCallers: 100}
		plan := func(kind source.Kind, name string) source.Plan {
			return source.Plan{Gives: kind, Follow: func(_ context.Context, sink source.Sink) { r.sinks.Store(name, sink) }}
		}
		tokens := source.NewStringDriver("env", func(_ source.Context, name string) source.Plan { return plan(source.Text, name) })
		objects := source.NewDriver("kubernetes_tls", func(_ source.Context, cfg *secretsv1.KubernetesTls) source.Plan {
			return plan(source.Bundle, cfg.GetName())
		})
		var err error
		r.set, err = sourcetest.Bench{Drivers: []source.Driver{tokens, objects}, Log: slog.New(slog.DiscardHandler)}.Compile(t, "{a: {env: a}, b: {env: b}}")
		r.must(err)
		scope := new(stats.Store).Root()
		r.Service, err = NewService(access.NewDoor(io.Discard, io.Discard, scope), r.log.Logger(), panics.NewReporter(r.log.Logger(), func() { r.panicked.Add(1) }), scope, nil)
		r.must(err)
		t.Cleanup(func() { r.streams.Wait(); r.Wait() })
		r.review(func(context.Context) error { return nil })
		r.grant("a", "b")
		if test(t, r); r.panicked.Load() != 0 {
			t.Error("the service panicked")
		}
	})
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) review(verdict func(context.Context) error) { r.verdict.Store(&verdict) }

// hang is an API server that never answers.
func hang(ctx context.Context) error {
	<-ctx.Done()
	return identity.ErrUnavailable
}

// grant reloads.
func (r *rig) grant(names ...string) {
	verifier := &identity.Verifier{BearerRules: 1, Review: func(ctx context.Context, _ string) (string, error) {
		return "pay/api", (*r.verdict.Load())(ctx)
	}}
	env := compile.Env{Log: r.log.Logger()}
	grants := grant.Compile(compile.NewResource(env, "").Scope(), []*sdsv1.Grant{
		{To: &sdsv1.Callers{Uid: new(uint32(1))}, Secrets: names},
		{To: &sdsv1.Callers{ServiceAccount: new("pay/api")}, Secrets: names},
	}, grant.Known{Secrets: r.set.Names(), Verifier: verifier, Namespace: "home"})
	r.door.Enforce(&access.Policy{
		Verifier: verifier, Grants: grants, Catalog: catalog.New(env, r.set, catalog.Objects{Namespace: "home"}), MaxCallers: r.maxCallers,
	})
	synctest.Wait()
}

// rotate takes a life of zero for no end.
func (r *rig) rotate(name, token string, life time.Duration) {
	var end time.Time
	if life > 0 {
		end = time.Now().Add(life)
	}
	sink, _ := r.sinks.Load(name)
	sink.(source.Sink).Set(source.NewText(token, end))
	synctest.Wait()
}

func asProcess(t *testing.T) context.Context {
	return peer.NewContext(t.Context(), &peer.Peer{AuthInfo: &connection{shown: identity.Evidence{Process: &identity.Process{UID: 1}}}})
}

func asPod(t *testing.T, life time.Duration) context.Context {
	claims := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(life).Unix()))
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("authorization", "Bearer e30."+claims+".c2ln"))
	return peer.NewContext(ctx, &peer.Peer{AuthInfo: new(connection)})
}

// client is the server's end of a delta stream.
type client struct {
	grpc.ServerStream
	t        *testing.T
	ctx      context.Context
	requests chan *discoveryv3.DeltaDiscoveryRequest

	mu     sync.Mutex
	events []string
	nonce  string
}

func (r *rig) connect(ctx context.Context, names ...string) *client {
	ctx, cancel := context.WithCancel(ctx)
	c := &client{t: r.t, ctx: ctx, requests: make(chan *discoveryv3.DeltaDiscoveryRequest, 10)}
	r.streams.Go(func() {
		defer cancel()
		err := r.DeltaSecrets(c)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.events = append(c.events, status.Code(err).String())
	})
	c.requests <- &discoveryv3.DeltaDiscoveryRequest{
		Node: &corev3.Node{ClientFeatures: []string{"xds.config.supports-resource-ttl"}}, ResourceNamesSubscribe: names,
	}
	synctest.Wait()
	return c
}

func (c *client) Context() context.Context { return c.ctx }

func (c *client) Recv() (*discoveryv3.DeltaDiscoveryRequest, error) {
	select {
	case req := <-c.requests:
		return req, nil
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	}
}

func (c *client) Send(resp *discoveryv3.DeltaDiscoveryResponse) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nonce = resp.GetNonce()
	for _, resource := range resp.GetResources() {
		secret := new(tlsv3.Secret)
		if err := resource.GetResource().UnmarshalTo(secret); err != nil {
			return err
		}
		event := secret.GetName() + "=" + string(secret.GetGenericSecret().GetSecret().GetInlineBytes())
		if resource.GetTtl() != nil {
			event += "/" + resource.GetTtl().AsDuration().String()
		}
		c.events = append(c.events, event)
	}
	return nil
}

// saw checks what came since it was last called: NAME=TOKEN/TTL for each secret, and the code that ended the stream.
func (c *client) saw(want string) *client {
	c.t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if got := strings.Join(c.events, " "); got != want {
		c.t.Errorf("the client saw %q, want %q", got, want)
	}
	c.events = nil
	return c
}

// answer accepts the last response or, given an error, rejects it.
func (c *client) answer(verdict error) *client {
	c.mu.Lock()
	c.requests <- &discoveryv3.DeltaDiscoveryRequest{ResponseNonce: c.nonce, ErrorDetail: status.Convert(verdict).Proto()}
	c.mu.Unlock()
	synctest.Wait()
	return c
}

package xds

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/message"
)

// restTransport polls a server with JSON.
type restTransport struct {
	service          *controlplane.Service
	cluster          string
	refresh, timeout time.Duration
}

func (c *Client) compileREST(s compile.Scope, cfg *corev3.ApiConfigSource) transport {
	if len(cfg.GetGrpcServices()) > 0 {
		s.Field("grpc_services").Fail("REST polling uses no gRPC service", "name the cluster in cluster_names, or use api_type: GRPC")
	}
	if cfg.GetSetNodeOnFirstMessageOnly() {
		s.Field("set_node_on_first_message_only").Harmless("it applies to gRPC streams only")
	}
	r := &restTransport{refresh: cfg.GetRefreshDelay().AsDuration(), timeout: compile.Duration(cfg.GetRequestTimeout(), time.Second)}
	if r.refresh < time.Millisecond {
		s.Field("refresh_delay").Fail("REST polling needs a delay of at least a millisecond", "set one, such as 5s")
	}
	if n := len(cfg.GetClusterNames()); n != 1 {
		s.Field("cluster_names").Failf("give exactly one", "%d clusters are given", n)
		return nil
	}
	r.cluster = cfg.GetClusterNames()[0]
	if r.service = c.opts.Calls.HTTP(s.Field("cluster_names").Index(0), r.cluster); r.service == nil {
		return nil
	}
	return r
}

func (r *restTransport) String() string { return r.service.String() }

func (r *restTransport) prepare(s compile.Scope, t *topic) { refuseDeltaOnly(s, t.kind) }

func (r *restTransport) run(ctx context.Context, f *feed) {
	session := r.service.Session(f.secrets()...)
	defer session.Close()
	for ctx.Err() == nil {
		session.Begin()
		err := r.poll(ctx, f)
		delay := r.refresh + rand.N(r.refresh)
		if err == nil {
			session.Answered()
			_ = backoff.Sleep(ctx, delay) // If ctx ends, so does the loop.
			continue
		}
		// A failure must not make polls rarer than they were configured to be.
		waiting, cancel := context.WithTimeout(ctx, delay)
		_ = session.Retry(waiting, err)
		cancel()
	}
}

// poll returns why the server gave no answer. A rejected update is one.
func (r *restTransport) poll(ctx context.Context, f *feed) error {
	t := f.topics[0]
	req := &discoveryv3.DiscoveryRequest{Node: f.client.opts.Node, TypeUrl: t.kind.URL()}
	f.client.updateUnlessDone(ctx, func() {
		f.countAttempt()
		req.ResourceNames, req.ResponseNonce, req.ErrorDetail = t.wanted().names, t.talk.last.nonce, t.talk.last.detail
		if !t.anyExpired() {
			req.VersionInfo = t.version
		}
	})
	resp, err := r.fetch(ctx, t.kind, req)
	f.client.updateUnlessDone(ctx, func() {
		if err != nil {
			f.fail(err)
			return
		}
		f.reach()
		if t.talk.last = (answer{}); resp != nil {
			t.talk.last = newAnswer(resp, t.receive(resp))
		}
	})
	return err
}

// fetch returns no response if nothing has changed.
func (r *restTransport) fetch(ctx context.Context, kind Type, req *discoveryv3.DiscoveryRequest) (*response, error) {
	body, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(req)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	call := message.NewRequest(ctx, http.MethodPost, r.cluster, "/v3/discovery:"+kind.restName)
	call.Header.Add("content-type", "application/json")
	call.Body, call.ContentLength = message.BytesBody(body), int64(len(body))
	data, modified, err := r.exchange(call)
	switch {
	case errors.Is(err, message.ErrBodyTooLarge):
		return nil, fmt.Errorf("the answer's %w of %d MiB", err, document.MaxResponseSize>>20)
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("no whole answer came within %v; raise request_timeout if the server is slow", r.timeout)
	case err != nil || !modified:
		return nil, err
	}
	state := new(discoveryv3.DiscoveryResponse)
	if _, err := decodeDocument("response.json", data, state, document.FromServer); err != nil {
		return &response{version: state.GetVersionInfo(), nonce: state.GetNonce(), err: err}, nil
	}
	return kind.decodeState(state), nil
}

func (r *restTransport) exchange(call *message.Request) (data []byte, modified bool, err error) {
	reply, err := r.service.Handler().RoundTrip(call)
	if err != nil {
		return nil, false, err
	}
	defer reply.Close()
	switch reply.Status {
	case http.StatusOK:
		data, err = message.ReadAll(reply.Body, document.MaxResponseSize)
		return data, true, err
	case http.StatusNotModified:
		return nil, false, nil
	}
	return nil, false, fmt.Errorf("HTTP status %d", reply.Status)
}

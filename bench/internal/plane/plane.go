// Package plane is a control plane for one proxy, which does next to no work of its own.
// With go-control-plane's cache, a large configuration would time the cache.
package plane

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
)

// patience is how long the proxy may take over a configuration.
const patience = 10 * time.Minute

// Plane serves ADS, in either protocol. Its methods are for one goroutine.
type Plane struct {
	server   *grpc.Server
	requests chan request
	send     sender
	updates  int
}

// sender sends a response, whose version is also its nonce.
type sender func(typeURL, version string, resources []*discoveryv3.Resource) error

// request is what matters in either protocol's.
type request struct {
	typeURL, nonce string
	// names is how many resources of the type the stream has subscribed to by now.
	names int
	reply sender
	err   error
}

// Serve returns a plane that serves on listener until it is closed.
func Serve(listener net.Listener) *Plane {
	p := &Plane{server: grpc.NewServer(grpc.MaxRecvMsgSize(math.MaxInt32)), requests: make(chan request)}
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(p.server, streams{requests: p.requests})
	go func() { _ = p.server.Serve(listener) }()
	return p
}

// Close ends the stream.
func (p *Plane) Close() { p.server.Stop() }

// Apply sends each type once the proxy has asked for all of it. It returns when the proxy has
// accepted them, with the time of its first request.
func (p *Plane) Apply(ctx context.Context, all Resources) (began time.Time, err error) {
	const version = "first"
	sent, accepted := make(map[string]bool), make(map[string]bool)
	for len(accepted) < len(all) {
		req, err := p.next(ctx)
		if err != nil {
			return began, err
		}
		if began.IsZero() {
			began, p.send = time.Now(), req.reply
		}
		resources := all[req.typeURL]
		switch wildcard := req.typeURL == clusterType; {
		case req.nonce == version:
			accepted[req.typeURL] = true
		case !sent[req.typeURL] && (wildcard || req.names == len(resources)):
			sent[req.typeURL] = true
			if err := p.send(req.typeURL, version, resources); err != nil {
				return began, err
			}
		}
	}
	return began, nil
}

// Move gives a service another endpoint, and returns when the proxy has accepted that.
func (p *Plane) Move(ctx context.Context, service, port int) error {
	resource, err := pack(name(service), endpoints(service, port))
	if err != nil {
		return err
	}
	p.updates++
	resource.Version = strconv.Itoa(p.updates)
	err = p.send(resource.Resource.TypeUrl, resource.Version, []*discoveryv3.Resource{resource})
	for req := (request{}); err == nil && req.nonce != resource.Version; {
		req, err = p.next(ctx)
	}
	return err
}

func (p *Plane) next(ctx context.Context) (request, error) {
	select {
	case req := <-p.requests:
		return req, req.err
	case <-ctx.Done():
		return request{}, errors.Join(errors.New("the proxy did not answer the control plane"), context.Cause(ctx))
	case <-time.After(patience):
		return request{}, fmt.Errorf("the proxy did not answer the control plane in %v", patience)
	}
}

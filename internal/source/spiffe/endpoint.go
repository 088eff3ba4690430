package spiffe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"path/filepath"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/source"
)

const (
	// callTimeout bounds a fetch, and the wait for the first message of a stream.
	callTimeout = 10 * time.Second
	// The agent is near, and a workload that has just been registered should not wait long.
	shortestRetry, longestRetry = 100 * time.Millisecond, 3 * time.Second
)

// endpoint is the address of a Workload API, as a URL.
type endpoint string

// compileEndpoint takes the position of the message that has the socket field.
func compileEndpoint(c source.Context, socket string) endpoint {
	const fix = "give a socket's path, unix:///PATH or tcp://IP:PORT"
	c, origin := c.Field("socket"), "it"
	if socket == "" {
		origin = workloadapi.SocketEnv
		if socket, _ = c.LookupEnv(workloadapi.SocketEnv); socket == "" {
			c.Fail("no socket is given, and "+workloadapi.SocketEnv+" is not set", fix)
			return ""
		}
	} else if !strings.Contains(socket, ":") {
		path, err := filepath.Abs(c.File(socket))
		if err != nil {
			c.Fail(err.Error(), "give an absolute path")
		}
		socket = (&url.URL{Scheme: "unix", Path: path}).String()
	}
	if err := workloadapi.ValidateAddress(socket); err != nil {
		c.Failf(fix, "%s is not the address of a Workload API: %v", origin, err)
	} else if u, _ := url.Parse(socket); u.Scheme == "unix" && u.Host != "" {
		c.Failf("write three slashes, as in unix:///run/spire/agent.sock", "%s names a Unix socket by a path that is not absolute", origin)
	}
	return endpoint(socket)
}

// compileID returns the zero ID for no text.
func compileID(c source.Context, text string) spiffeid.ID {
	id, err := spiffeid.FromString(text)
	if err != nil && text != "" {
		c.Failf("write it as spiffe://TRUST-DOMAIN/PATH", "this is not a SPIFFE ID: %v", err)
	}
	return id
}

// compileDomain returns the zero domain for no text.
func compileDomain(c source.Context, text string) spiffeid.TrustDomain {
	domain, err := spiffeid.TrustDomainFromString(text)
	if text != "" && (err != nil || text != domain.Name() && text != domain.IDString()) {
		c.Fail("this is not the name of a trust domain", "give the name alone and in lower case, as in example.org")
	}
	return domain
}

// connect does not wait for the connection.
func (e endpoint) connect(ctx context.Context) (*workloadapi.Client, error) {
	redial := grpcbackoff.DefaultConfig
	redial.BaseDelay, redial.MaxDelay = shortestRetry, longestRetry
	return workloadapi.New(ctx, workloadapi.WithAddr(string(e)), workloadapi.WithBackoffStrategy(new(retries)), workloadapi.WithDialOptions(
		grpc.WithNoProxy(), grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: callTimeout}),
	))
}

// explain words the failure of a call.
func (e endpoint) explain(err error) error {
	s, fromCall := status.FromError(err)
	switch {
	case errors.Is(err, io.EOF):
		return fmt.Errorf("the Workload API at %s ended the stream", e)
	case !fromCall:
		return fmt.Errorf("the Workload API at %s sent something unusable: %w", e, err)
	case s.Code() == codes.PermissionDenied:
		return fmt.Errorf("the Workload API at %s has no such identity for this process (%q); register the workload, and it is picked up within seconds", e, s.Message())
	case s.Code() == codes.Unavailable:
		return fmt.Errorf("the Workload API at %s is unavailable (%q); check that the agent runs and that its socket is mounted", e, s.Message())
	}
	return fmt.Errorf("the Workload API at %s failed with %v (%q)", e, s.Code(), s.Message())
}

// retries spaces out the attempts at a stream.
type retries struct{ failures int }

func (*retries) NewBackoff() workloadapi.Backoff { return new(retries) }

func (r *retries) Reset() { r.failures = 0 }

func (r *retries) Next() time.Duration {
	r.failures++
	return shortestRetry + backoff.Policy{Base: shortestRetry, Max: longestRetry - shortestRetry}.Delay(r.failures)
}

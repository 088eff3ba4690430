package main

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// crowd is the clients, which accept each token as Envoy does.
type crowd struct {
	size     int
	complete chan delivery
	failed   chan error
	running  sync.WaitGroup

	mu sync.Mutex
	// counts is how many clients have had each token.
	counts map[int]int
}

// delivery is the moment at which the last client had a token.
type delivery struct {
	token int
	at    time.Time
}

func (c *crowd) start(ctx context.Context, socket string) {
	for range c.size {
		c.running.Go(func() {
			select {
			case c.failed <- c.follow(ctx, socket):
			default:
			}
		})
	}
}

func (c *crowd) follow(ctx context.Context, socket string) error {
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := secretv3.NewSecretDiscoveryServiceClient(conn).StreamSecrets(ctx, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	var resp *discoveryv3.DiscoveryResponse
	for {
		req := &discoveryv3.DiscoveryRequest{ResourceNames: []string{"token"}, VersionInfo: resp.GetVersionInfo(), ResponseNonce: resp.GetNonce()}
		if err := stream.Send(req); err != nil {
			return err
		}
		if resp, err = stream.Recv(); err != nil {
			return err
		}
		secret := new(tlsv3.Secret)
		if err := resp.GetResources()[0].UnmarshalTo(secret); err != nil {
			return err
		}
		number, _, _ := strings.Cut(string(secret.GetGenericSecret().GetSecret().GetInlineBytes()), "x")
		token, err := strconv.Atoi(number)
		if err != nil {
			return err
		}
		if c.count(token) == c.size {
			select {
			case c.complete <- delivery{token, time.Now()}:
			case <-ctx.Done():
			}
		}
	}
}

func (c *crowd) count(token int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counts[token]++
	return c.counts[token]
}

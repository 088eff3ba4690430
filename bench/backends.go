package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"

	"github.com/sendling/sendling/bench/internal/load"
)

const (
	replySize = 1 << 10
	bulkMiB   = 16
)

// backends are nginx and a gRPC server. Both refuse a request that lacks the token.
type backends struct {
	// Plain, Spare and TLS are nginx's ports.
	Plain, Spare, TLS, GRPC int
	Token, Reply            string
	bulk                    []byte

	nginx *process
	echo  *grpc.Server
}

func (r *rig) startBackends(ctx context.Context) error {
	server, err := findPeer(nginx)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp4", loopback(0))
	if err != nil {
		return err
	}
	b := &backends{GRPC: portOf(listener), Token: rand.Text(), Reply: string(randomText(replySize)), bulk: randomText(bulkMiB << 20)}
	b.echo = load.NewEchoServer(b.authorization())
	go func() { _ = b.echo.Serve(listener) }()
	r.backends = b

	if err := os.WriteFile(filepath.Join(r.dir, "bulk"), b.bulk, 0o600); err != nil {
		return err
	}
	if err := freePorts(&b.Plain, &b.Spare, &b.TLS); err != nil {
		return err
	}
	b.nginx, err = r.launchOn(ctx, r.loadCore, server, "backend", parameters{Port: b.Plain})
	return err
}

func (b *backends) authorization() string { return "Bearer " + b.Token }

func (b *backends) stop() {
	b.echo.Stop()
	if b.nginx != nil {
		b.nginx.stop()
	}
}

// randomText has the token's own letters in it, so that a scrubber cannot skip through it.
func randomText(size int) []byte {
	raw := make([]byte, size/4*3)
	_, _ = rand.Read(raw)
	return base64.StdEncoding.AppendEncode(nil, raw)
}

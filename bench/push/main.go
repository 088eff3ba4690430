// Push measures how long `sendling sds` takes to push one rotation to many streams, each on a
// connection of its own. docs/token-server.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
)

// refresh leaves the streams time to settle between two rotations.
const refresh = 5 * time.Second

func main() {
	binary := flag.String("binary", "", "the sendling binary to measure (default: build this checkout)")
	streams := flag.Int("streams", 5000, "how many clients wait for the token")
	rounds := flag.Int("rounds", 5, "how many rotations to measure")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, *binary, *streams, *rounds)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "push:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, binary string, streams, rounds int) error {
	if streams < 1 || rounds < 1 {
		return errors.New("give at least one stream and one round")
	}
	dir, err := os.MkdirTemp("", "sendling-push")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if binary == "" {
		binary = filepath.Join(dir, "sendling")
		build := exec.CommandContext(ctx, "go", "build", "-o", binary, "github.com/sendling/sendling/cmd/sendling")
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("go build: %w\n%s", err, output)
		}
	}
	source := startIssuer()
	defer source.Close()
	server, err := startServer(binary, dir, source.URL)
	if err != nil {
		return err
	}
	defer func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	}()

	ctx, cancel := context.WithTimeout(ctx, time.Minute+time.Duration(rounds+1)*refresh)
	defer cancel()
	clients := &crowd{size: streams, complete: make(chan delivery, 1), failed: make(chan error, 1), counts: make(map[int]int)}
	defer clients.running.Wait()
	defer cancel()
	clients.start(ctx, filepath.Join(dir, "sds.sock"))
	return measure(ctx, source, clients, rounds)
}

func measure(ctx context.Context, source *issuer, clients *crowd, rounds int) error {
	var slowest time.Duration
	// The first token that all have may have reached them as they connected.
	for round := range rounds + 1 {
		select {
		case last := <-clients.complete:
			if round > 0 {
				issued, fetches := source.since(last.token, last.at)
				slowest = max(slowest, last.at.Sub(issued))
				fmt.Printf("rotation %d: %d streams in %v, fetches from the source: %d\n", round, clients.size, last.at.Sub(issued).Round(time.Millisecond), fetches)
			}
		case err := <-clients.failed:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	fmt.Println("slowest:", slowest.Round(time.Millisecond))
	return nil
}

func startServer(binary, dir, tokenURL string) (*exec.Cmd, error) {
	config := fmt.Appendf(nil, `listen: unix://sds.sock
secrets: {token: {url: {url: %q}, refresh: %v}}
grants: [{to: {uid: %d}, secrets: [token]}]
`, tokenURL, refresh, os.Geteuid())
	if err := os.WriteFile(filepath.Join(dir, "sds.yaml"), config, 0o600); err != nil {
		return nil, err
	}
	server := exec.Command(binary, "sds", "-l", "warning", "-c", filepath.Join(dir, "sds.yaml"))
	server.Stderr = os.Stderr
	return server, server.Start()
}

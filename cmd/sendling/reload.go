package main

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/proxy"
)

// shortFileDrainTime is long, so that a reload cuts no stream or tunnel that was allowed when it began.
const shortFileDrainTime = 24 * time.Hour

// drainForShortFile gives the drain flags the defaults that suit a reload.
func (c *commandLine) drainForShortFile(flags *pflag.FlagSet) {
	if !flags.Changed("drain-time-s") {
		c.DrainTime = durationpb.New(shortFileDrainTime)
	}
	if !flags.Changed("drain-strategy") {
		c.DrainStrategy = adminv3.CommandLineOptions_Immediate
	}
}

// noteFile remembers what the file holds before it is first read, so that no change is missed.
// It returns nil for what cannot be read twice, such as a pipe.
func noteFile(path string) *filewatch.Snapshot {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	seen := new(filewatch.Snapshot)
	_, _ = seen.Read(path) // Reading the configuration reports it.
	return seen
}

// reloadOnChange follows the short file until stop is called.
func (c *commandLine) reloadOnChange(p *proxy.Proxy, seen *filewatch.Snapshot, log *slog.Logger) (stop func()) {
	log = log.With("component", "config")
	ctx, cancel := context.WithCancel(context.Background())
	files, done := filewatch.New(log), make(chan struct{})
	go func() {
		defer close(done)
		files.Follow(ctx, filewatch.Target{Seen: seen}, func(changed *filewatch.Snapshot) bool {
			err := c.reload(ctx, p)
			if lacksDescriptors(err) {
				log.Warn("the changed file is tried again until descriptors are free, and the last good one goes on serving", "error", err.Error())
			}
			for failures := 1; lacksDescriptors(err); failures++ {
				if !c.awaitRetry(ctx, changed, failures) {
					return true
				}
				err = c.reload(ctx, p)
			}
			if err == nil {
				log.Info("configuration reloaded")
			} else if ctx.Err() == nil {
				log.Error("the changed file is refused, and the last good one goes on serving", "error", err.Error())
			}
			return true
		})
	}()
	return func() {
		cancel()
		<-done
		files.Close()
	}
}

func (c *commandLine) reload(ctx context.Context, p *proxy.Proxy) error {
	next, err := c.readBootstrap()
	if err != nil {
		return err
	}
	return p.Reload(ctx, next)
}

// lacksDescriptors goes by the text, which is all that a configuration's problems keep of their causes.
// The words for the whole system's limit start the same way.
func lacksDescriptors(err error) bool {
	return err != nil && strings.Contains(err.Error(), syscall.EMFILE.Error())
}

// awaitRetry reports false if ctx ends, or if the file no longer is as it was in tried. The watcher
// then takes it, once its writer has finished.
func (c *commandLine) awaitRetry(ctx context.Context, tried *filewatch.Snapshot, failures int) bool {
	pause := backoff.Policy{Base: 500 * time.Millisecond, Max: 5 * time.Second}
	before, beforeErr := tried.Read(c.ConfigPath)
	for ; backoff.Sleep(ctx, pause.Delay(failures)) == nil; failures++ {
		if now, err := compile.ReadFile(c.ConfigPath); !lacksDescriptors(err) {
			return beforeErr == nil && err == nil && bytes.Equal(now, before)
		}
	}
	return false
}

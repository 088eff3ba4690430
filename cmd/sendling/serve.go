package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/proxy"
)

// shutdownGrace is the most that requests under way get after a signal to stop.
const shutdownGrace = 5 * time.Second

type serveFlags struct {
	source           config.Source
	mode, logLevel   string
	adminAddressPath string
	concurrency      uint16
	drainSeconds     uint32
}

func newServeCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "sendling -c FILE",
		Short: "A proxy that holds credentials so that workloads need not",
		Example: `  sendling -c envoy.yaml
  sendling -c envoy.yaml --mode validate
  sendling demo`,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.source.Path, "config-path", "c", "", "the Envoy v3 bootstrap `file`, in YAML or JSON")
	flags.StringVar(&f.source.YAML, "config-yaml", "", "a bootstrap as `text`, merged over the file")
	flags.StringVar(&f.mode, "mode", "serve", "serve, or validate the configuration and exit")
	flags.StringVarP(&f.logLevel, "log-level", "l", "info", "trace, debug, info, warning, error, critical or off")
	flags.Uint16Var(&f.concurrency, "concurrency", 0, "how many `cores` to use (default: all that are available)")
	flags.Uint32Var(&f.drainSeconds, "drain-time-s", 600, "`seconds` that requests get after SIGTERM, up to 5")
	flags.StringVar(&f.adminAddressPath, "admin-address-path", "", "write the admin port's address to this `file`")
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	return cmd
}

func (f *serveFlags) run(cmd *cobra.Command, _ []string) error {
	if f.source == (config.Source{}) {
		return errors.New("no configuration was given; pass -c FILE or --config-yaml TEXT, or try `sendling demo`")
	}
	if f.mode != "serve" && f.mode != "validate" {
		return fmt.Errorf("unknown --mode %q; use serve or validate", f.mode)
	}
	level, err := logging.ParseLevel(f.logLevel)
	if err != nil {
		return err
	}
	if cmd.Flags().Changed("concurrency") {
		runtime.GOMAXPROCS(max(int(f.concurrency), 1))
	}
	bootstrap, err := config.Read(f.source)
	if err != nil {
		return err
	}
	log := slog.New(logging.NewHandler(os.Stderr, level))
	opts := []proxy.Option{proxy.WithLogger(log), proxy.WithOutput(os.Stdout, os.Stderr), proxy.WithEnvironment(os.LookupEnv)}
	if f.mode == "serve" {
		return f.serve(bootstrap, log, opts)
	}
	if err := proxy.Validate(bootstrap, opts...); err != nil {
		return err
	}
	fmt.Printf("configuration '%s' OK\n", f.source.Path)
	return nil
}

func (f *serveFlags) serve(bootstrap *config.Bootstrap, log *slog.Logger, opts []proxy.Option) error {
	stop, reopen := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	notifyReopen(reopen)
	// Neither a closed terminal nor a log collector that went away should stop traffic.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)

	p, err := proxy.Start(context.Background(), bootstrap, opts...)
	if err != nil {
		return err
	}
	defer p.Close()
	if f.adminAddressPath != "" && p.AdminAddr() != nil {
		if err := os.WriteFile(f.adminAddressPath, []byte(p.AdminAddr().String()), 0o644); err != nil {
			return fmt.Errorf("--admin-address-path: %w", err)
		}
	}
	for {
		select {
		case <-reopen:
			p.ReopenLogs()
		case received := <-stop:
			log.Info("shutting down", "signal", received.String())
			// A second signal ends the wait.
			ctx, release := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
			defer release()
			ctx, cancel := context.WithTimeout(ctx, min(shutdownGrace, time.Duration(f.drainSeconds)*time.Second))
			defer cancel()
			p.Shutdown(ctx)
			return nil
		}
	}
}

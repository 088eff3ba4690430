package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/sds"
)

func newSDSCommand() *cobra.Command {
	var path, logLevel string
	var check bool
	cmd := &cobra.Command{
		Use:   "sds -c FILE",
		Short: "Serve tokens and certificates to the callers that may have them",
		Long: `Serve tokens and certificates, over SDS and HTTP, to the callers that may have them.

The audit log goes to standard output. docs/token-server.md describes the file.`,
		Example: `  sendling sds -c sds.yaml
  sendling sds -c sds.yaml --check`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if path == "" {
				return errors.New("no configuration was given; pass -c FILE")
			}
			level, err := logging.ParseLevel(logLevel)
			if err != nil {
				return fmt.Errorf("--log-level: %w", err)
			}
			log := slog.New(logging.NewHandler(os.Stderr, level))
			opts := sds.Options{Logger: log, Audit: os.Stdout, LookupEnv: os.LookupEnv}
			if !check {
				defer spoolLog(log)()
				return serveSDS(path, opts)
			}
			if err := sds.Validate(path, opts); err != nil {
				return err
			}
			fmt.Printf("configuration '%s' OK\n", path)
			return nil
		},
	}
	cmd.Flags().StringVarP(&path, "config-path", "c", "", "the configuration `file`, in YAML or JSON")
	cmd.Flags().BoolVar(&check, "check", false, "validate the file and exit")
	cmd.Flags().StringVarP(&logLevel, "log-level", "l", "info", "trace, debug, info, warning, error, critical or off")
	return cmd
}

func serveSDS(path string, opts sds.Options) error {
	stop, reload := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	signal.Notify(reload, syscall.SIGHUP)
	// A log collector that went away should not stop rotation. Commands would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	server, err := sds.Start(path, opts)
	if err != nil {
		return err
	}
	// A reload may wait for a source, and must not keep a signal to stop waiting.
	var reloads sync.WaitGroup
	defer reloads.Wait()
	defer server.Close()
	for {
		select {
		case <-reload:
			reloads.Go(func() { _ = server.Reload() })
		case received := <-stop:
			opts.Logger.Info("shutting down", "signal", received.String())
			return nil
		}
	}
}

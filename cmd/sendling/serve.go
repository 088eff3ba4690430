package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"github.com/spf13/cobra"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/version"
	"github.com/sendling/sendling/proxy"
)

// shutdownGrace is the most that requests under way get after a signal to stop.
const shutdownGrace = 5 * time.Second

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sendling -c FILE",
		Short: "A proxy that holds credentials so that workloads need not",
		Long: `A proxy that holds credentials so that workloads need not.

It also takes Envoy's other flags, such as --disable-hot-restart: see docs/reference/flags.md.`,
		Example: `  sendling run -c egress.yaml -- curl https://api.github.com/user
  sendling -c envoy.yaml
  sendling -c envoy.yaml --mode validate
  sendling demo`,
	}
	cmd.RunE = declareFlags(cmd.Flags()).run
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	return cmd
}

func (c *commandLine) run(cmd *cobra.Command, _ []string) error {
	switch {
	case c.printVersion:
		fmt.Printf("\n%s  version: %s\n\n", os.Args[0], version.String())
		return nil
	case c.printHotRestartVersion:
		fmt.Fprintln(os.Stderr, "disabled")
		return nil
	}
	if err := c.resolve(); err != nil {
		return err
	}
	log, err := c.openLog()
	if err != nil {
		return err
	}
	return c.runBootstrap(cmd, log)
}

func (c *commandLine) runBootstrap(cmd *cobra.Command, log *slog.Logger) error {
	if cmd.Flags().Changed("concurrency") {
		runtime.GOMAXPROCS(max(int(c.concurrency), 1))
	}
	c.Concurrency = uint32(runtime.GOMAXPROCS(0))
	if c.EnableCoreDump {
		debug.SetTraceback("crash")
	}
	seen := noteFile(c.ConfigPath)
	bootstrap, err := c.readBootstrap()
	if err != nil {
		return err
	}
	if log, err = c.adoptLogFormat(cmd.Flags(), bootstrap, log); err != nil {
		return err
	}
	if bootstrap.IsShortFile() {
		c.drainForShortFile(cmd.Flags())
		c.followed = seen
	}
	if c.Mode != adminv3.CommandLineOptions_Validate {
		return c.serve(bootstrap, log)
	}
	if err := proxy.Validate(bootstrap, c.proxyOptions(log)...); err != nil {
		return err
	}
	fmt.Printf("configuration '%s' OK\n", c.ConfigPath)
	return nil
}

func (c *commandLine) readBootstrap() (*config.Bootstrap, error) {
	bootstrap, err := config.Read(config.Source{Path: c.ConfigPath, YAML: c.ConfigYaml, AllowUnknownFields: c.AllowUnknownStaticFields})
	if err == nil {
		err = c.addStatusPorts(bootstrap.Proto())
	}
	if err != nil || c.ServiceNode+c.ServiceCluster+c.ServiceZone == "" {
		return bootstrap, err
	}
	node := cmp.Or(bootstrap.Proto().GetNode(), &corev3.Node{})
	node.Id, node.Cluster = cmp.Or(c.ServiceNode, node.GetId()), cmp.Or(c.ServiceCluster, node.GetCluster())
	if c.ServiceZone != "" {
		node.Locality = cmp.Or(node.GetLocality(), &corev3.Locality{})
		node.Locality.Zone = c.ServiceZone
	}
	bootstrap.Proto().Node = node
	return bootstrap, nil
}

func (c *commandLine) proxyOptions(log *slog.Logger) []proxy.Option {
	opts := []proxy.Option{
		proxy.WithLogger(log), proxy.WithOutput(os.Stdout, os.Stderr), proxy.WithEnvironment(os.LookupEnv),
		proxy.WithDrainTime(c.DrainTime.AsDuration()), proxy.WithCommandLine(c.CommandLineOptions),
	}
	if c.DrainStrategy == adminv3.CommandLineOptions_Immediate {
		opts = append(opts, proxy.WithImmediateDrain())
	}
	switch {
	case c.RejectUnknownDynamicFields:
		opts = append(opts, proxy.WithRejectUnknownDynamicFields())
	case c.IgnoreUnknownDynamicFields:
		opts = append(opts, proxy.WithIgnoreUnknownDynamicFields())
	}
	return opts
}

func (c *commandLine) serve(bootstrap *config.Bootstrap, log *slog.Logger) error {
	stop, reopen := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	notifyReopen(reopen)
	// Neither a closed terminal nor a log collector that went away should stop traffic.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)

	if c.BaseIdPath != "" {
		// No two processes share anything by it, so even a "dynamic" one need not be unique.
		if err := os.WriteFile(c.BaseIdPath, strconv.AppendUint(nil, c.BaseId, 10), 0o644); err != nil {
			return fmt.Errorf("--base-id-path: %w; name a writable file", err)
		}
	}
	defer spoolLog(log)()
	p, err := proxy.Start(context.Background(), bootstrap, c.proxyOptions(log)...)
	if err != nil {
		return err
	}
	defer p.Close()
	if c.Mode == adminv3.CommandLineOptions_InitOnly {
		return nil
	}
	if c.followed != nil {
		defer c.reloadOnChange(p, c.followed, log)()
	}
	// Scripts that launch Envoy wait for these words.
	log.Info("starting main dispatch loop")
	for {
		select {
		case <-reopen:
			p.ReopenLogs()
			logging.Reopen(log)
		case <-p.Done():
			return nil
		case received := <-stop:
			log.Info("shutting down", "signal", received.String())
			// A second signal ends the wait.
			ctx, release := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
			defer release()
			ctx, cancel := context.WithTimeout(ctx, min(c.shutdownGrace, c.DrainTime.AsDuration()))
			defer cancel()
			p.Shutdown(ctx)
			return nil
		}
	}
}

package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

// commandLine is Envoy's flags. Most go straight into the message that /server_info shows,
// and resolve adds the rest.
type commandLine struct {
	*adminv3.CommandLineOptions

	mode, drainStrategy, ipVersion, socketMode, disabledExtensions string
	drainSeconds, parentShutdownSeconds, flushMilliseconds         uint32
	concurrency                                                    uint16
	printVersion, printHotRestartVersion                           bool
	shutdownGrace                                                  time.Duration
	readiness, metrics                                             statusAddress
	// followed is the short file as it was first read, or nil if nothing is reloaded.
	followed *filewatch.Snapshot
}

func declareFlags(flags *pflag.FlagSet) *commandLine {
	c := &commandLine{CommandLineOptions: &adminv3.CommandLineOptions{}, shutdownGrace: shutdownGrace}
	flags.SortFlags = false
	flags.StringVarP(&c.ConfigPath, "config-path", "c", "", "a short `file` or an Envoy v3 bootstrap, in YAML or JSON")
	flags.StringVar(&c.ConfigYaml, "config-yaml", "", "a bootstrap as `text`, merged over the file")
	flags.StringVar(&c.mode, "mode", "serve", "serve; validate the configuration and exit; or init_only, to bind its addresses too")
	flags.StringVar(&c.ServiceNode, "service-node", "", "the node's `id`, in place of the bootstrap's")
	flags.StringVar(&c.ServiceCluster, "service-cluster", "", "the node's cluster `name`, in place of the bootstrap's")
	flags.StringVar(&c.ServiceZone, "service-zone", "", "the node's `zone`, in place of the bootstrap's")
	flags.BoolVar(&c.AllowUnknownStaticFields, "allow-unknown-static-fields", false, "only warn of unknown fields in the bootstrap")
	flags.BoolVar(&c.RejectUnknownDynamicFields, "reject-unknown-dynamic-fields", false, "refuse discovered resources with unknown fields")
	flags.BoolVar(&c.IgnoreUnknownDynamicFields, "ignore-unknown-dynamic-fields", false, "do not warn of unknown fields in discovered resources")
	flags.StringVarP(&c.LogLevel, "log-level", "l", "info", "trace, debug, info, warning, error, critical or off")
	flags.StringVar(&c.ComponentLogLevel, "component-log-level", "", "a `list` such as upstream:debug,config:trace")
	flags.StringVar(&c.LogPath, "log-path", "", "append the log to this `file`, not to standard error")
	flags.StringVar(&c.LogFormat, "log-format", logging.DefaultFormat, "an spdlog `pattern`")
	flags.Uint16Var(&c.concurrency, "concurrency", 0, "how many `cores` to use (default: all that are available)")
	flags.Uint32Var(&c.drainSeconds, "drain-time-s", 600, "`seconds` that draining connections get; after SIGTERM, up to 5")
	flags.StringVar(&c.drainStrategy, "drain-strategy", "gradual", "gradual, or immediate to ask every client to close at once")
	flags.StringVar(&c.AdminAddressPath, "admin-address-path", "", "write the admin port's address to this `file`")
	flags.Var(&c.readiness, "readiness-address", "serve /healthz/ready, and nothing else, at this `IP:port`")
	flags.Var(&c.metrics, "metrics-address", "serve /metrics, and nothing else, at this `IP:port`")
	flags.StringArrayVar(&c.StatsTag, "stats-tag", nil, "a tag for every statistic, as `name:value`; may be repeated")
	flags.BoolVar(&c.EnableCoreDump, "enable-core-dump", false, "dump core on a crash")
	flags.BoolVar(&c.printVersion, "version", false, "print the version and exit")

	hidden := pflag.NewFlagSet("", pflag.ContinueOnError)
	c.declareLauncherFlags(hidden)
	hidden.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	flags.AddFlagSet(hidden)
	return c
}

// declareLauncherFlags declares those that only a program written for Envoy has reason to pass.
func (c *commandLine) declareLauncherFlags(flags *pflag.FlagSet) {
	flags.BoolVar(&c.AllowUnknownStaticFields, "allow-unknown-fields", false, "")
	flags.StringVar(&c.disabledExtensions, "disable-extensions", "", "")
	flags.StringVar(&c.ipVersion, "local-address-ip-version", "v4", "")

	// There is no hot restart.
	flags.Uint64Var(&c.BaseId, "base-id", 0, "")
	flags.StringVar(&c.BaseIdPath, "base-id-path", "", "")
	flags.BoolVar(&c.UseDynamicBaseId, "use-dynamic-base-id", false, "")
	flags.Uint32Var(&c.RestartEpoch, "restart-epoch", 0, "")
	flags.Uint32Var(&c.parentShutdownSeconds, "parent-shutdown-time-s", 900, "")
	flags.StringVar(&c.SocketPath, "socket-path", "@envoy_domain_socket", "")
	flags.StringVar(&c.socketMode, "socket-mode", "0", "")
	flags.BoolVar(&c.DisableHotRestart, "disable-hot-restart", false, "")
	flags.BoolVar(&c.SkipHotRestartOnNoParent, "skip-hot-restart-on-no-parent", false, "")
	flags.BoolVar(&c.SkipHotRestartParentStats, "skip-hot-restart-parent-stats", false, "")
	flags.BoolVar(&c.printHotRestartVersion, "hot-restart-version", false, "")

	// What these ask for is always so.
	flags.BoolVar(&c.CpusetThreads, "cpuset-threads", false, "")
	flags.BoolVar(&c.LogFormatEscaped, "log-format-escaped", false, "")
	flags.BoolVar(&c.SkipDeprecatedLogs, "skip-deprecated-logs", false, "")

	// These tune parts of Envoy that have no counterpart.
	flags.Uint32Var(&c.flushMilliseconds, "file-flush-interval-msec", 10000, "")
	flags.Uint32("file-flush-min-size-kb", 64, "")
	flags.BoolVar(&c.EnableFineGrainLogging, "enable-fine-grain-logging", false, "")
	flags.BoolVar(&c.EnableMutexTracing, "enable-mutex-tracing", false, "")
}

// resolve completes the message, and returns every mistake.
func (c *commandLine) resolve() error {
	var errs []error
	fail := func(format string, args ...any) { errs = append(errs, fmt.Errorf(format, args...)) }
	if c.ConfigPath == "" && c.ConfigYaml == "" {
		fail("no configuration was given; pass -c FILE or --config-yaml TEXT, or try `sendling demo`")
	}
	switch c.mode {
	case "serve":
	case "validate":
		c.Mode = adminv3.CommandLineOptions_Validate
	case "init_only":
		c.Mode = adminv3.CommandLineOptions_InitOnly
	default:
		fail("unknown --mode %q; use serve or validate, or init_only", c.mode)
	}
	switch c.drainStrategy {
	case "gradual":
	case "immediate":
		c.DrainStrategy = adminv3.CommandLineOptions_Immediate
	default:
		fail("unknown --drain-strategy %q; use gradual or immediate", c.drainStrategy)
	}
	switch c.ipVersion {
	case "v4":
	case "v6":
		c.LocalAddressIpVersion = adminv3.CommandLineOptions_v6
	default:
		fail("unknown --local-address-ip-version %q; use v4 or v6", c.ipVersion)
	}
	if c.RestartEpoch > 0 {
		fail("--restart-epoch %d asks for a hot restart, which is not supported; stop the old process, and start this one with epoch 0", c.RestartEpoch)
	}
	if c.disabledExtensions != "" {
		fail("--disable-extensions is not supported; remove it, and see docs/compatibility.md for the extensions that are built in")
	}
	mode, err := strconv.ParseUint(c.socketMode, 8, 32)
	if err != nil {
		fail("--socket-mode %q is not an octal number; write one such as 600", c.socketMode)
	}
	c.SocketMode = uint32(mode)
	c.DrainTime = durationpb.New(time.Duration(c.drainSeconds) * time.Second)
	c.ParentShutdownTime = durationpb.New(time.Duration(c.parentShutdownSeconds) * time.Second)
	c.FileFlushInterval = durationpb.New(time.Duration(c.flushMilliseconds) * time.Millisecond)
	return errors.Join(append(errs, checkStatsTags(c.StatsTag))...)
}

func checkStatsTags(tags []string) error {
	seen := make(map[string]bool)
	for _, tag := range tags {
		if !regexp.MustCompile(`^[a-zA-Z_]\w*:[^.]+$`).MatchString(tag) {
			return fmt.Errorf("--stats-tag %q is malformed; write name:value, with letters, digits or _ in the name and no dot in the value", tag)
		}
		name, _, _ := strings.Cut(tag, ":")
		if name == "le" {
			return errors.New("--stats-tag le would clash with the label of histograms' buckets; choose another name")
		}
		if seen[name] {
			return fmt.Errorf("--stats-tag %s is given twice; give each name one value", name)
		}
		seen[name] = true
	}
	return nil
}

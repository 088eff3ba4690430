package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/sendling/sendling/cmd/sendling/internal/run"
	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
	"github.com/sendling/sendling/cmd/sendling/internal/run/sandbox"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

// initFlag makes this process the first of --isolate's namespaces.
const initFlag = "as-init"

type runCommand struct {
	run.Options
	logLevel string
	asInit   bool
}

func newRunCommand() *cobra.Command {
	r := new(runCommand)
	cmd := &cobra.Command{
		Use:   "run -c FILE [flags] -- COMMAND [ARG...]",
		Short: "Give a command API access without giving it the keys",
		Long: `Give a command API access without giving it the keys.

It starts a proxy for the short file, points the command at it, and exits with the command's
status. docs/reference/run.md says what is protected with and without --isolate.`,
		Example: `  sendling run -c egress.yaml -- curl https://api.github.com/user
  sendling run -c egress.yaml --isolate -- ./agent
  sendling run -c egress.yaml --learn -- npm install`,
		DisableFlagsInUseLine: true,
		Run:                   func(_ *cobra.Command, args []string) { child.Exit(r.run(args)) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.SetInterspersed(false)
	flags.StringVarP(&r.ConfigPath, "config-path", "c", "", "the short `file`")
	flags.BoolVar(&r.Isolate, "isolate", false, "on Linux, make the proxy the command's only way out, and hide the secrets' files")
	flags.StringArrayVar(&r.Hide, "hide", nil, "with --isolate, hide this `path` too; may be repeated")
	flags.BoolVar(&r.Learn, "learn", false, "allow unlisted hosts, without credentials, and print their entries at the end")
	flags.StringVar(&r.Caller, "caller", "", "be the file's caller of this `name`")
	flags.StringVar(&r.Audit, "audit", "", "append a JSON line for each request to this `file`")
	flags.BoolVar(&r.Admin, "admin", false, "open the admin port, at the file's address or a free one")
	flags.StringVarP(&r.logLevel, "log-level", "l", "warning", "trace, debug, info, warning, error, critical or off")
	flags.BoolVar(&r.asInit, initFlag, false, "")
	flags.Lookup(initFlag).Hidden = true
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		os.Exit(refuseRun(err))
		return nil
	})
	return cmd
}

func (r *runCommand) run(args []string) int {
	level, err := logging.ParseLevel(r.logLevel)
	switch {
	case r.asInit:
		if err = sandbox.Init(); err == nil {
			return 0
		}
	case err != nil:
		err = fmt.Errorf("--log-level: %w", err)
	case r.ConfigPath == "":
		err = errors.New("no short file is named with -c")
	case len(args) == 0:
		err = errors.New("no command follows --")
	case len(r.Hide) > 0 && !r.Isolate:
		err = errors.New("--hide needs --isolate")
	default:
		r.Args, r.InitArgs, r.Environ = args, []string{"run", "--" + initFlag}, os.Environ()
		r.Log = slog.New(logging.NewHandler(os.Stderr, level))
		defer spoolLog(r.Log)()
		return run.Run(r.Options)
	}
	return refuseRun(err)
}

// refuseRun returns a status that is not taken for the command's.
func refuseRun(err error) int {
	fmt.Fprintf(os.Stderr, "sendling: %v; see sendling run --help\n", err)
	return child.StatusFailed
}

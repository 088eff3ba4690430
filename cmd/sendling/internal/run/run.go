// Package run gives one command a proxy of its own, and none of that proxy's secrets.
package run

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
	"github.com/sendling/sendling/cmd/sendling/internal/run/sandbox"
	"github.com/sendling/sendling/internal/shortfile"
	"github.com/sendling/sendling/proxy"
)

// patience is how long a start may take before we say what it waits for.
const patience = time.Second

// Options are the command line, and the environment.
type Options struct {
	ConfigPath, Caller, Audit string
	Isolate, Learn, Admin     bool
	// Hide names further files to hide under Isolate.
	Hide []string
	// Args is the command. InitArgs make this program call [sandbox.Init].
	Args, InitArgs []string
	Environ        []string
	Log            *slog.Logger
}

type session struct {
	Options
	environ environment
	console *console
	// folder is temporary, and holds nothing secret.
	folder string
	// box is nil without Isolate.
	box *sandbox.Sandbox
	// sourcePath is where the sources' programs find others, under Isolate.
	sourcePath []string
}

// interrupted is a signal that came before the command had started.
type interrupted syscall.Signal

func (i interrupted) Error() string { return syscall.Signal(i).String() }

// Run returns the status for [child.Exit]. It has said why, if that is not the command's own.
func Run(opts Options) int {
	// Our children die with the thread that started them.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := &session{Options: opts, environ: opts.Environ, console: &console{to: os.Stderr}}
	status, err := s.run()
	if err == nil {
		return status
	}
	if received, ok := errors.AsType[interrupted](err); ok {
		return child.StatusAfter(syscall.Signal(received))
	}
	for line := range strings.Lines(err.Error()) {
		s.console.say("%s", strings.TrimSuffix(line, "\n"))
	}
	if failure, ok := errors.AsType[*child.StartError](err); ok {
		return failure.Status
	}
	return child.StatusFailed
}

func (s *session) run() (status int, err error) {
	stop := make(chan os.Signal, 1)
	for _, each := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(each) {
			signal.Notify(stop, each)
		}
	}
	if s.Isolate {
		if s.box, err = sandbox.Open(s.InitArgs); err != nil {
			return 0, err
		}
		defer func() {
			if err := s.box.Close(); err != nil {
				s.console.say("warning: %v", err)
			}
		}()
	}
	if err := child.Protect(); err != nil {
		return 0, fmt.Errorf("cannot keep this process from being traced: %w", err)
	}
	if s.folder, err = os.MkdirTemp("", "sendling-run-"); err != nil {
		return 0, fmt.Errorf("%w; set TMPDIR to a writable folder", err)
	}
	defer os.RemoveAll(s.folder)
	if s.folder, err = filepath.Abs(s.folder); err != nil {
		return 0, err
	}
	cfg, err := s.readConfiguration()
	if err != nil {
		return 0, err
	}
	if s.Isolate && len(cfg.inventory.of(program)) > 0 {
		if err := s.narrowPath(); err != nil {
			return 0, err
		}
	}
	audit, err := openAudit(cfg.audit, s.console, cfg.learns)
	if err != nil {
		return 0, err
	}
	defer audit.close()
	p, err := s.startProxy(cfg, audit)
	if err != nil {
		return 0, err
	}
	defer p.Close()
	if err := s.awaitSecrets(p, cfg, stop); err != nil {
		return 0, err
	}
	if status, err = s.runCommand(p, cfg, stop); err != nil {
		return 0, err
	}
	// The last audit lines are written as the connections close.
	p.Close()
	if s.Learn {
		audit.printLearned(s.ConfigPath)
	}
	return status, nil
}

func (s *session) startProxy(cfg *configuration, audit *auditor) (*proxy.Proxy, error) {
	opts := []proxy.Option{proxy.WithLogger(s.Log), proxy.WithOutput(audit, os.Stderr), proxy.WithEnvironment(func(name string) (string, bool) {
		if value, ok := cfg.overlay[name]; ok {
			return value, true
		}
		return s.environ.lookup(name)
	})}
	if s.box != nil {
		opts = append(opts, proxy.WithListen(s.box.Listen))
	}
	return proxy.Start(context.Background(), cfg.bootstrap, opts...)
}

func (s *session) awaitSecrets(p *proxy.Proxy, cfg *configuration, stop <-chan os.Signal) error {
	if err := cfg.checkLocalSources(s.environ); err != nil {
		return err
	}
	for slow := time.After(patience); ; {
		select {
		case <-slow:
			for _, missing := range p.Missing() {
				s.console.say("waiting for %s", missing)
			}
		case received := <-stop:
			return interrupted(received.(syscall.Signal))
		case <-p.Done():
			return errors.New("the proxy was shut down before the command started")
		case <-p.Ready():
			var lacking error
			for _, missing := range p.Missing() {
				lacking = errors.Join(lacking, fmt.Errorf("the command was not started, for lack of %s", missing))
			}
			return lacking
		}
	}
}

func (s *session) runCommand(p *proxy.Proxy, cfg *configuration, stop <-chan os.Signal) (int, error) {
	bundle, err := s.writeBundle(cfg)
	if err != nil {
		return 0, err
	}
	address := url.URL{Scheme: "http", User: url.UserPassword(cfg.caller, cfg.overlay[passwordVariable]), Host: p.ListenerAddr(shortfile.ProxyListener).String()}
	mask := newMask(cfg, s.environ)
	command := child.Command{Args: s.maskArgs(mask), Env: mask.environment(s.environ).withProxy(address.String(), directHosts(cfg.file)).withBundle(bundle)}
	start := child.Start
	if s.box != nil {
		start = func(c child.Command) (child.Process, error) { return s.startIsolated(cfg, c) }
	}
	s.warnOfExposure(cfg)
	if admin := p.AdminAddr(); admin != nil {
		s.console.say("the admin port is http://%s", admin)
	}
	return child.Run(command, func(c child.Command) (child.Process, error) {
		select {
		case received := <-stop:
			return nil, interrupted(received.(syscall.Signal))
		default:
			return start(c)
		}
	})
}

// maskArgs undoes a shell's expansion of a secret's variable.
func (s *session) maskArgs(m *mask) []string {
	args := make([]string, len(s.Args))
	for i, arg := range s.Args {
		if args[i] = m.within(arg); args[i] != arg {
			s.console.say("warning: argument %d holds a secret; the command gets its placeholder, but the list of processes shows ours", i)
		}
	}
	return args
}

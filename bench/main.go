// Bench measures Sendling beside HAProxy, nginx, Caddy and Traefik, on loopback.
// docs/performance.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

// publishedSize is the size that the targets are for.
const publishedSize = 10_000

type settings struct {
	scenarios, peers  string
	binaries          []string
	rounds, cores     int
	duration          time.Duration
	profiles          string
	syscalls, publish bool
	size              int
	save              string
}

func main() {
	var s settings
	flag.StringVar(&s.scenarios, "scenarios", "all", "a `list` from "+scenarioNames()+"; or all, or none")
	flag.StringVar(&s.peers, "peers", "", "a `list` from haproxy, nginx, caddy and traefik; or none (default: the first two, and the others if they are on PATH)")
	flag.Func("binary", "a sendling `binary` to measure; repeat it to compare several (default: build this checkout)", func(path string) error {
		s.binaries = append(s.binaries, path)
		return nil
	})
	flag.IntVar(&s.rounds, "rounds", 25, "interleaved rounds")
	flag.DurationVar(&s.duration, "duration", 300*time.Millisecond, "each contender's turn in a round")
	flag.IntVar(&s.cores, "cores", 1, "cores for Sendling; with more than one, no peers run and -profiles saves mutex profiles too")
	flag.StringVar(&s.profiles, "profiles", "", "save CPU profiles of Sendling in this `folder`, from 5 s of load after the rounds")
	flag.BoolVar(&s.syscalls, "syscalls", false, "count system calls with perf, in one more turn after the rounds")
	flag.IntVar(&s.size, "size", publishedSize, "idle connections, and clusters and routes")
	flag.StringVar(&s.save, "save", "", "keep the results in this `file`, in place of its earlier ones for the same rows")
	flag.BoolVar(&s.publish, "publish", false, "write the saved results into "+pagePath+" and its chart; -save is "+publishedResults+" unless given")
	flag.Parse()
	if s.publish && s.save == "" {
		s.save = publishedResults
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, s)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func (s settings) check() error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is not a flag; name scenarios with -scenarios", flag.Arg(0))
	case s.rounds < 1 || s.duration <= 0 || s.cores < 1 || s.size < 1:
		return errors.New("-rounds, -duration, -cores and -size must be above zero")
	case s.save != "" && (s.cores != 1 || s.size != publishedSize):
		return errors.New("the table's rows are for the default -cores and -size; leave those out, or -save and -publish")
	}
	if _, err := os.Stat(pagePath); s.publish && err != nil {
		return fmt.Errorf("%w; run -publish in the root of a checkout", err)
	}
	return nil
}

func run(ctx context.Context, s settings) error {
	chosen, err := chooseScenarios(s.scenarios)
	if err := errors.Join(err, s.check()); err != nil {
		return err
	}
	if err := measure(ctx, s, chosen); err != nil || !s.publish {
		return err
	}
	return publish(s.save)
}

// measure goes on after a scenario that is void, so that the others' time is not lost.
func measure(ctx context.Context, s settings, chosen []scenario) error {
	if len(chosen) == 0 {
		return nil
	}
	r, err := newRig(ctx, s)
	if err != nil {
		return err
	}
	defer r.close()
	var void []string
	for i, scenario := range chosen {
		r.progress.heading = fmt.Sprintf("[%d/%d] %s", i+1, len(chosen), scenario.name)
		err := scenario.run(ctx, r)
		r.progress.clear()
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s is void: %v\n", scenario.name, err)
			void = append(void, scenario.name)
		}
	}
	if void != nil {
		return fmt.Errorf("void, for the reasons above: %s", strings.Join(void, ", "))
	}
	return nil
}

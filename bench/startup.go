package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"github.com/sendling/sendling/bench/internal/report"
)

// fewRounds caps the rounds of what is slow to measure, or hardly varies.
const fewRounds = 5

// measureStart covers the time from exec to /ready, and the memory that is resident afterwards.
func measureStart(ctx context.Context, r *rig) error {
	for _, file := range []struct{ name, part string }{{"short", "short"}, {"bootstrap", "http"}} {
		if err := measureStartTime(ctx, r, "start-"+file.name, file.part); err != nil {
			return err
		}
		if err := measureIdleMemory(ctx, r, "memory-"+file.name, file.part); err != nil {
			return err
		}
	}
	return nil
}

func measureStartTime(ctx context.Context, r *rig, row, part string) error {
	l := subjects(r)
	defer l.stop()
	err := l.interleave(ctx, r, r.rounds, func(e *entrant) (float64, error) {
		defer e.stop()
		took, err := e.startReady(ctx, r, part)
		return milliseconds(took), err
	})
	if err != nil {
		return err
	}
	return r.record(row, l.series())
}

func measureIdleMemory(ctx context.Context, r *rig, row, part string) error {
	l := subjects(r)
	defer l.stop()
	for _, e := range l {
		for range min(r.rounds, fewRounds) {
			if _, err := e.startReady(ctx, r, part); err != nil {
				return e.blame(err)
			}
		}
	}
	settle(ctx, settling)
	for _, e := range l {
		var anonymous []float64
		for _, p := range e.processes {
			m, err := p.memory()
			if err != nil {
				return e.blame(err)
			}
			e.Values, anonymous = append(e.Values, m.resident), append(anonymous, m.anonymous)
		}
		e.Note = fmt.Sprintf("%.1f MiB of it anonymous", report.Quantile(anonymous, 0.5))
	}
	return r.record(row, l.series())
}

// subjects returns the Sendling binaries, with none started.
func subjects(r *rig) (l lineup) {
	for _, c := range r.among() {
		l.enter(r, c)
	}
	return l
}

func (e *entrant) startReady(ctx context.Context, r *rig, part string) (time.Duration, error) {
	p, err := r.spawn(ctx, r.proxyCores, e.contender, part, parameters{})
	if err != nil {
		return 0, err
	}
	e.processes = append(e.processes, p)
	err = p.awaitReady(ctx)
	return time.Since(p.started), err
}

func (p *process) awaitReady(ctx context.Context) error {
	return p.await(startLimit, func() error {
		_, err := p.adminPage(ctx, "/ready")
		return err
	})
}

// measureProxytest measures this checkout whatever -binary says, since proxytest is a library.
func measureProxytest(ctx context.Context, r *rig) error {
	r.progress.show("building")
	binary := filepath.Join(r.dir, "intest")
	if output, err := exec.CommandContext(ctx, "go", "test", "-c", "-trimpath", "-o", binary, module+"/bench/internal/intest").CombinedOutput(); err != nil {
		return fmt.Errorf("go test -c: %w\n%s", err, output)
	}
	_, bootstrap, err := r.render(sendling, "http", parameters{})
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(r.dir, "bootstrap.yaml"), bootstrap, 0o600); err != nil {
		return err
	}
	test := exec.CommandContext(ctx, "taskset", "-c", r.proxyCores, binary, "-test.bench=Start", "-test.benchtime=1x", fmt.Sprint("-test.count=", r.rounds+1))
	test.Dir, test.Env = r.dir, []string{"BENCH_BOOTSTRAP=bootstrap.yaml"}
	output, err := test.CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	times := parseMilliseconds(string(output))
	if len(times) != r.rounds+1 {
		return fmt.Errorf("found %d times, not %d, in:\n%s", len(times), r.rounds+1, output)
	}
	return r.record("proxytest", []report.Series{{
		Name: "Sendling", Role: report.Subject, Values: times[1:], Note: fmt.Sprintf("%.1f ms for a process's first", times[0]),
	}})
}

// parseMilliseconds reads the output of Go benchmarks.
func parseMilliseconds(output string) (times []float64) {
	for _, match := range regexp.MustCompile(`\s(\d+) ns/op`).FindAllStringSubmatch(output, -1) {
		nanoseconds, _ := strconv.ParseFloat(match[1], 64)
		times = append(times, nanoseconds/1e6)
	}
	return times
}

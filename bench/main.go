// Bench measures the CPU that Sendling, HAProxy and nginx spend on a request, side by
// side on loopback. docs/performance.md gives the method.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
)

type settings struct {
	scenarios string
	binary    string
	rounds    int
	duration  time.Duration
}

func main() {
	var s settings
	flag.StringVar(&s.scenarios, "scenarios", "h1,h2,paused", "which scenarios to run")
	flag.StringVar(&s.binary, "binary", "", "the sendling binary to measure (default: build this checkout)")
	flag.IntVar(&s.rounds, "rounds", 3, "interleaved rounds, of which the median is kept")
	flag.DurationVar(&s.duration, "duration", 8*time.Second, "length of each measurement, in whole seconds")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, s)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, s settings) error {
	if s.rounds < 1 || s.duration < time.Second {
		return fmt.Errorf("cannot measure %d rounds of %v; give at least one round of one second", s.rounds, s.duration)
	}
	var chosen []scenario
	names := strings.Split(s.scenarios, ",")
	for _, name := range names {
		if i := slices.IndexFunc(scenarios, func(s scenario) bool { return s.name == name }); i >= 0 {
			chosen = append(chosen, scenarios[i])
		} else if name != "paused" {
			return fmt.Errorf("there is no scenario %q; choose from h1, h2 and paused", name)
		}
	}
	r, err := newRig(ctx, s.binary)
	if err != nil {
		return err
	}
	defer r.close()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	for _, scenario := range chosen {
		results, err := measureAll(ctx, r, scenario, s)
		if err != nil {
			return err
		}
		report(table, scenario, results)
	}
	if slices.Contains(names, "paused") {
		return reportPaused(ctx, r, table)
	}
	return nil
}

// measureAll returns each contender's samples, cheapest first.
func measureAll(ctx context.Context, r *rig, scenario scenario, s settings) (map[string][]sample, error) {
	results := make(map[string][]sample)
	for round := range s.rounds {
		for _, c := range r.contenders {
			result, err := r.measure(ctx, c, scenario, s.duration)
			if err != nil {
				return nil, fmt.Errorf("%s, %s: %w", scenario.name, c.name, err)
			}
			fmt.Fprintf(os.Stderr, "%s round %d/%d  %-8s %6.1f µs\n", scenario.name, round+1, s.rounds, c.name, result.microseconds)
			results[c.name] = append(results[c.name], result)
		}
	}
	for _, samples := range results {
		slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(a.microseconds, b.microseconds) })
	}
	return results, nil
}

func report(w io.Writer, scenario scenario, results map[string][]sample) {
	median := func(name string) sample { return results[name][len(results[name])/2] }
	cheaperPeer := min(median("haproxy").microseconds, median("nginx").microseconds)
	defer fmt.Fprintln(w)
	fmt.Fprintln(w, scenario.name+"\tµs/request\trange\tratio to cheaper peer\trequests/s\tpeak MiB")
	for _, name := range []string{"sendling", "haproxy", "nginx"} {
		samples, m := results[name], median(name)
		fmt.Fprintf(w, "%s\t%.1f\t%.1f-%.1f\t%.2f\t%.0f\t%.0f\n", name, m.microseconds,
			samples[0].microseconds, samples[len(samples)-1].microseconds, m.microseconds/cheaperPeer, m.perSecond, m.peakMiB)
	}
}

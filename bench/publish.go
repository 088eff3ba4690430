package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/sendling/sendling/bench/internal/report"
)

// These are relative to the root of a checkout.
const (
	publishedResults = "bench/results.jsonl"
	pagePath         = "docs/performance.md"
	chartPath        = "docs/images/performance.svg"
)

// publish writes the table and the chart from saved results.
func publish(saved string) error {
	results, err := report.Load(saved)
	if err != nil {
		return err
	}
	if len(results) == 0 {
		return fmt.Errorf("there are no results in %s to publish", saved)
	}
	old, err := os.ReadFile(pagePath)
	if err != nil {
		return err
	}
	page, err := report.Splice(string(old), results)
	if err != nil {
		return fmt.Errorf("%s: %w", pagePath, err)
	}
	return errors.Join(os.WriteFile(pagePath, []byte(page), 0o644), os.WriteFile(chartPath, []byte(report.Chart(results)), 0o644))
}

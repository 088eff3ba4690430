package stats

import "strings"

// PrometheusName returns a statistic's or a label's name as Prometheus is given it.
func PrometheusName(name string) string {
	return strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' {
			return r
		}
		return '_'
	}, name)
}

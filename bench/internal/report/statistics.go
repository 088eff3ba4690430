package report

import (
	"math"
	"slices"
	"strconv"
)

// Quantile interpolates between the two nearest of values, of which there must be one.
func Quantile(values []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	below := int(whole)
	return sorted[below] + fraction*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
}

// summary is a median with its quartiles.
type summary struct{ low, median, high float64 }

func summarize(values []float64) summary {
	return summary{Quantile(values, 0.25), Quantile(values, 0.5), Quantile(values, 0.75)}
}

// ratios divides round by round, so that what slows a whole round cancels out.
func ratios(values, base []float64) []float64 {
	each := make([]float64, len(values))
	for i := range each {
		each[i] = values[i] / base[i]
	}
	return each
}

func mean(values []float64) (sum float64) {
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}

// figure gives about three significant digits.
func figure(value float64) string {
	decimals := 2
	if value >= 100 {
		decimals = 0
	} else if value >= 10 {
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

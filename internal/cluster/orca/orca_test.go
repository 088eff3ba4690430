package orca

import (
	"encoding/base64"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	weightedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/client_side_weighted_round_robin/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

func policyOf(t *testing.T, text string) *Policy {
	return Compile(compiletest.NewResource(t).Scope(), compiletest.Parse(t, &weightedv3.ClientSideWeightedRoundRobin{}, text))
}

func TestWeightOfAReport(t *testing.T) {
	binary := func(r *Report) string {
		data, err := proto.Marshal(r)
		if err != nil {
			t.Fatal(err)
		}
		return "BIN " + base64.StdEncoding.EncodeToString(data)
	}
	const named = `metric_names_for_computing_utilization: ["named_metrics.queue", "mem_utilization"]`
	tests := []struct {
		config, header string
		want           uint32
	}{
		{"", "TEXT rps_fractional=100, cpu_utilization=0.5", 200},
		{"", "TEXT rps_fractional:100,cpu_utilization:0.5,application_utilization:0.25", 400},
		{"", "TEXT rps_fractional=100, cpu_utilization=0.5, eps=50", 100},
		{"error_utilization_penalty {}", "TEXT rps_fractional=100, cpu_utilization=0.5, eps=50", 200},
		{named, "TEXT rps_fractional=100, application_utilization=0.1, mem_utilization=0.5, named_metrics.queue=4", 25},
		{named, `JSON {"rps_fractional": 100, "cpuUtilization": 0.5, "newer": 1}`, 200},
		{"", binary(&Report{RpsFractional: 1e30, CpuUtilization: 1}), math.MaxUint32},
		{"", binary(&Report{RpsFractional: 0.1, CpuUtilization: 1}), 1},
		{"", binary(&Report{RpsFractional: 1, CpuUtilization: math.NaN()}), 0},
		{"", "TEXT cpu_utilization=0.5", 0},
		{"", "TEXT rps_fractional=100", 0},
		{"", "TEXT rps_fractional=100, cpu_utilization=0.5, eps=-1", 0},
		{"", "TEXT rps_fractional=100, cpu_utilization=0.5, heat=1", 0},
		{"", "BIN !", 0},
	}
	for _, tt := range tests {
		var header message.Header
		header.Add(reportHeader, tt.header)
		if got := policyOf(t, tt.config).weigh(parse(&header)); got != tt.want {
			t.Errorf("%s: weight = %d, want %d", tt.header, got, tt.want)
		}
	}
}

func TestBlackoutAndExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := policyOf(t, "")
		scales := []*Scale{p.NewScale(), p.NewScale(), p.NewScale()}
		report := func() {
			scales[0].Take(&Report{RpsFractional: 10, CpuUtilization: 1})
			scales[1].Take(&Report{RpsFractional: 30, CpuUtilization: 1})
		}
		wantAfter := func(wait time.Duration, want ...uint32) {
			t.Helper()
			time.Sleep(wait)
			if got := Weights(scales); !slices.Equal(got, want) {
				t.Errorf("weights = %v, want %v", got, want)
			}
		}
		for range 2 {
			report()
			wantAfter(9*time.Second, 1, 1, 1)
			report()
			wantAfter(time.Second, 10, 30, 20)
			wantAfter(3*time.Minute, 1, 1, 1)
		}
	})
}

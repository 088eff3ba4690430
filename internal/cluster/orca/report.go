package orca

import (
	"encoding/base64"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

const (
	reportHeader       = "endpoint-load-metrics"
	binaryReportHeader = "endpoint-load-metrics-bin"
)

// Inspect passes take the report in a response's headers or, failing that, the one in its
// trailers once the body has been read.
func Inspect(resp *message.Response, take func(*Report)) {
	if report := parse(&resp.Header); report != nil {
		take(report)
	} else if resp.Body != nil {
		resp.Body = &inspectedBody{Body: resp.Body, take: take}
	}
}

type inspectedBody struct {
	message.Body
	take  func(*Report)
	ended bool
}

func (b *inspectedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if bodyedit.IsEnd(err) && !b.ended && b.Trailer() != nil {
		b.ended = true
		if report := parse(b.Trailer()); report != nil {
			b.take(report)
		}
	}
	return chunk, err
}

// parse returns nil unless there is a report, and all of it can be read.
func parse(header *message.Header) *Report {
	format, text := "BIN", header.Get(binaryReportHeader)
	if text == "" {
		if format, text, _ = strings.Cut(header.Get(reportHeader), " "); text == "" {
			return nil
		}
	}
	report, ok := new(Report), false
	switch format {
	case "BIN":
		// gRPC leaves the padding out.
		data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(text, "="))
		ok = err == nil && proto.Unmarshal(data, report) == nil
	case "JSON":
		ok = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal([]byte(text), report) == nil
	case "TEXT":
		ok = parseText(text, report)
	}
	if !ok {
		return nil
	}
	return report
}

// parseText reads a list such as "cpu_utilization=0.3, named_metrics.queue=4".
func parseText(text string, r *Report) bool {
	r.NamedMetrics, r.Utilization = make(map[string]float64), make(map[string]float64)
	for entry := range strings.SplitSeq(text, ",") {
		i := strings.IndexAny(entry, "=:")
		if i < 0 {
			return false
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(entry[i+1:]), 64)
		if err != nil || value < 0 || math.IsNaN(value) || math.IsInf(value, 0) {
			return false
		}
		name := strings.TrimSpace(entry[:i])
		switch field, key, _ := strings.Cut(name, "."); {
		case field == "named_metrics" && key != "":
			r.NamedMetrics[key] = value
		case field == "utilization" && key != "":
			r.Utilization[key] = value
		case name == "cpu_utilization":
			r.CpuUtilization = value
		case name == "mem_utilization":
			r.MemUtilization = value
		case name == "application_utilization":
			r.ApplicationUtilization = value
		case name == "eps":
			r.Eps = value
		case name == "rps_fractional":
			r.RpsFractional = value
		default:
			return false
		}
	}
	return true
}

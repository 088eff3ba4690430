package statsink

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"

	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/config/metrics/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// tagStyle is where a dialect of statsd puts tags.
type tagStyle uint8

const (
	noTags tagStyle = iota
	// dogTags is name:1|c|#tag:value,tag:value.
	dogTags
	// graphiteTags is name;tag=value;tag=value:1|c.
	graphiteTags
)

type statsd struct {
	style  tagStyle
	prefix string
	out    lineWriter
}

// lineWriter carries lines, which come without their endings, to a server.
type lineWriter interface {
	write(ctx context.Context, lines []string) error
	close()
}

func compileStatsd(ctx extension.Context, cfg *metricsv3.StatsdSink) sink {
	if name := cfg.GetTcpClusterName(); cfg.GetAddress() == nil {
		ctx.Clusters.Expect(ctx.Scope.Field("tcp_cluster_name"), name)
		return newStatsd(noTags, cfg.GetPrefix(), &streamWriter{clusters: ctx.Clusters, cluster: name})
	}
	return newStatsd(noTags, cfg.GetPrefix(), compileDatagrams(ctx.Scope, cfg.GetAddress(), nil))
}

func newStatsd(style tagStyle, prefix string, out lineWriter) sink {
	return &statsd{style, cmp.Or(prefix, "envoy") + ".", out}
}

func (d *statsd) run(s *schedule) {
	defer d.out.close()
	s.repeat(func(ctx context.Context, snap *snapshot) error { return d.out.write(ctx, d.render(snap)) })
}

func (d *statsd) render(snap *snapshot) (lines []string) {
	for _, c := range snap.counters {
		before, after := d.surround(c.Identity)
		lines = append(lines, fmt.Sprintf("%s:%d|c%s", before, c.delta, after))
	}
	for _, g := range snap.gauges {
		before, after := d.surround(g.Identity)
		// A sign would make it a change and not a value.
		lines = append(lines, fmt.Sprintf("%s:%d|g%s", before, max(g.value, 0), after))
	}
	for _, h := range snap.histograms {
		before, after := d.surround(h.Identity)
		if kept := uint64(len(h.samples)); kept < h.sampled {
			after = "|@" + strconv.FormatFloat(float64(kept)/float64(h.sampled), 'f', -1, 32) + after
		}
		for _, sample := range h.samples {
			lines = append(lines, fmt.Sprintf("%s:%.3f|ms%s", before, sample, after))
		}
	}
	return lines
}

// surround returns what stands before a line's value, and what after its type.
func (d *statsd) surround(id stats.Identity) (before, after string) {
	if d.style == noTags {
		return blank(d.prefix+id.Name, ":"), ""
	}
	before = blank(d.prefix+id.Family, ":|;")
	for i, label := range id.Labels {
		switch {
		case d.style == graphiteTags:
			before += ";" + blank(label.Tag(), ":|;=") + "=" + blank(label.Value, ":|;")
		case i == 0:
			after = "|#" + blank(label.Tag(), ":|,") + ":" + blank(label.Value, "|,")
		default:
			after += "," + blank(label.Tag(), ":|,") + ":" + blank(label.Value, "|,")
		}
	}
	return before, after
}

// blank keeps a name from ending its field or its line.
func blank(text, reserved string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || strings.ContainsRune(reserved, r) {
			return '_'
		}
		return r
	}, text)
}

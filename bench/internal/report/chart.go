package report

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The chart's layout, in pixels. Its scale is logarithmic.
const (
	chartWidth, plotLeft, plotRight = 860, 290, 780
	plotTop, rowHeight              = 84, 30
	leastRatio, greatestRatio       = 0.25, 16
)

// The chart has a background of its own, so it can be read on any page.
const chartStyle = `<style>
svg { --paper: #fff; --ink: #1f2328; --grid: #d8dee4; --ours: #0969da; --other: #656d76; --target: #bc4c00; font: 13px sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --grid: #30363d; --ours: #58a6ff; --other: #9198a1; --target: #f0883e }
}
.paper { fill: #fff; fill: var(--paper) }
text { fill: #1f2328; fill: var(--ink) }
.grid { stroke: #d8dee4; stroke: var(--grid) }
.level { stroke: #1f2328; stroke: var(--ink) }
.ours { fill: #0969da; fill: var(--ours); stroke: #0969da; stroke: var(--ours); stroke-width: 2 }
.other { fill: #656d76; fill: var(--other); font-size: 11px }
.target { stroke: #bc4c00; stroke: var(--target); stroke-width: 3 }
</style>`

type canvas struct{ strings.Builder }

func (c *canvas) line(class string, x1, y1, x2, y2 float64) {
	fmt.Fprintf(c, "<line class=%q x1=\"%.1f\" y1=\"%g\" x2=\"%.1f\" y2=\"%g\"/>\n", class, x1, y1, x2, y2)
}

func (c *canvas) dot(class string, x, y float64) {
	fmt.Fprintf(c, "<circle class=%q cx=\"%.1f\" cy=\"%g\" r=\"4\"/>\n", class, x, y)
}

// text is centred on y.
func (c *canvas) text(class, anchor string, x, y float64, text string) {
	fmt.Fprintf(c, "<text class=%q text-anchor=%q x=\"%.1f\" y=\"%g\">%s</text>\n", class, anchor, x, y+4, html.EscapeString(text))
}

func position(ratio float64) float64 {
	ratio = min(max(ratio, leastRatio), greatestRatio)
	return plotLeft + (plotRight-plotLeft)*math.Log(ratio/leastRatio)/math.Log(greatestRatio/leastRatio)
}

// Chart draws, as SVG, the rows that are ratios to HAProxy or nginx.
func Chart(results []Result) string {
	var marks canvas
	bottom := float64(plotTop)
	for _, r := range rows() {
		if o, measured := r.outcome(results); measured && r.kind == toPeer {
			marks.row(r, o, bottom+rowHeight/2)
			bottom += rowHeight
		}
	}

	const title = "Cost as a multiple of the cheaper of HAProxy and nginx. Less is better."
	var c canvas
	fmt.Fprintf(&c, "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%g\" viewBox=\"0 0 %[1]d %[2]g\" role=\"img\">\n", chartWidth, bottom+36)
	fmt.Fprintf(&c, "<title>%s</title>\n%s\n<rect class=\"paper\" width=\"100%%\" height=\"100%%\" rx=\"6\"/>\n", title, chartStyle)
	c.text("", "start", 16, 22, title)
	c.legend(52)
	for ratio := leastRatio; ratio <= greatestRatio; ratio *= 2 {
		class := "grid"
		if ratio == 1 {
			class = "level"
		}
		c.line(class, position(ratio), plotTop, position(ratio), bottom)
		c.text("", "middle", position(ratio), bottom+14, fmt.Sprintf("%g×", ratio))
	}
	return c.String() + marks.String() + "</svg>\n"
}

func (c *canvas) legend(y float64) {
	c.line("ours", 16, y, 44, y)
	c.dot("ours", 30, y)
	c.text("", "start", 52, y, "Sendling: median and quartiles")
	c.line("target", 280, y-9, 280, y+9)
	c.text("", "start", 290, y, "Target")
	c.dot("other", 370, y)
	c.text("", "start", 382, y, "Other Go proxies")
}

func (c *canvas) row(r row, o outcome, y float64) {
	c.text("", "end", plotLeft-14, y, r.work)
	if r.limit > 0 {
		c.line("target", position(r.limit), y-9, position(r.limit), y+9)
	}
	for _, s := range o.Series {
		if s.Role == Reference {
			x := position(summarize(ratios(s.Values, o.base.Values)).median)
			c.dot("other", x, y)
			c.text("other", "middle", x, y-13, s.Name)
		}
	}
	c.line("ours", position(o.judged.low), y, position(o.judged.high), y)
	c.dot("ours", position(o.judged.median), y)
	c.text("", "end", chartWidth-16, y, figure(o.judged.median)+"×")
}

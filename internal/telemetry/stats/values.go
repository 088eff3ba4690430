package stats

import "sync/atomic"

// Counter only goes up, unless an operator resets it.
type Counter struct{ value atomic.Uint64 }

// usedBeforeReset is a bit of a counter's value, so that counting stays one operation.
const usedBeforeReset = 1 << 63

// Inc adds one.
func (c *Counter) Inc() { c.value.Add(1) }

// Add adds n.
func (c *Counter) Add(n uint64) { c.value.Add(n) }

// Value returns the count.
func (c *Counter) Value() uint64 { return c.value.Load() &^ usedBeforeReset }

// Used reports whether the counter has ever counted.
func (c *Counter) Used() bool { return c.value.Load() != 0 }

// Reset returns the count to zero.
func (c *Counter) Reset() {
	if c.Used() {
		c.value.Store(usedBeforeReset)
	}
}

// Gauge goes up and down.
type Gauge struct {
	value atomic.Int64
	used  atomic.Bool
}

// Add adds n, which may be negative, and returns the new value.
func (g *Gauge) Add(n int64) int64 {
	if !g.used.Load() {
		g.used.Store(true)
	}
	return g.value.Add(n)
}

// Set replaces the value.
func (g *Gauge) Set(n int64) {
	g.used.Store(true)
	g.value.Store(n)
}

// Value returns the current value.
func (g *Gauge) Value() int64 { return g.value.Load() }

// Used reports whether the gauge was ever written.
func (g *Gauge) Used() bool { return g.used.Load() }

// Text is a readout of a string, such as a version.
type Text struct{ value atomic.Pointer[string] }

// Set replaces the value.
func (t *Text) Set(value string) { t.value.Store(&value) }

// Value returns the current value.
func (t *Text) Value() string {
	if value := t.value.Load(); value != nil {
		return *value
	}
	return ""
}

// Used reports whether the readout was ever written.
func (t *Text) Used() bool { return t.value.Load() != nil }

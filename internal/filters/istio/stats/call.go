package stats

import (
	"sync"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// call counts the messages of one gRPC call as they pass. Its two bodies are read by different goroutines.
type call struct {
	filter *httpFilter

	mu sync.Mutex
	// early has the messages that came before the server was known, and so before the tally.
	early amounts
	tally *tally
}

func (c *call) count(direction quantity, messages uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tally == nil {
		c.early[direction] += messages
		return
	}
	var measured amounts
	measured[direction] = messages
	c.tally.add(&measured)
}

// open settles the labels, unless they are settled.
func (c *call) open(in *format.Input) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tally == nil {
		var l labels
		c.filter.describe(&l, in.Info, in.Request)
		c.tally = c.filter.messages.open(&l, in)
		c.tally.add(&c.early)
	}
}

// Observe implements [message.Observer].
func (c *call) Observe(req *message.Request, resp *message.Response, trailer *message.Header, end time.Time) {
	c.open(&format.Input{Request: req, Response: resp, Trailer: trailer, Info: req.Info, End: end})
	c.tally.close()
}

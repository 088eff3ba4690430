package accesslog

import (
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Loggers are the access logs of one connection manager or TCP proxy.
type Loggers []*logger

type logger struct {
	// accepts is nil if everything is logged.
	accepts Filter
	output  output
	// These belong to the Sinks.
	tokens *atomic.Pointer[format.TokenPlaces]
	panics *panics.Reporter
}

// output renders an entry in scratch, and queues a copy.
type output interface {
	write(in format.Input, scratch *[]byte)
}

// textOutput writes lines to a file or a standard stream.
type textOutput struct {
	layout layout
	// sink is nil until the logger's resource is started.
	sink atomic.Pointer[sink]
}

// layout renders one entry, with its line ending.
type layout interface {
	Append(dst []byte, in format.Input) []byte
}

func (o *textOutput) write(in format.Input, line *[]byte) {
	if k := o.sink.Load(); k != nil {
		if *line = o.layout.Append((*line)[:0], in); len(*line) > 0 {
			k.add(*line)
		}
	}
}

var lineBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Log records a finished exchange or connection. It keeps nothing of in, and never waits
// for a write.
func (ls Loggers) Log(in format.Input) {
	if len(ls) == 0 {
		return
	}
	defer ls[0].panics.Recover(nil) // Many entries are written from timers.
	line := lineBuffers.Get().(*[]byte)
	for _, l := range ls {
		if l.accepts == nil || l.accepts(in) {
			in.Tokens = l.tokens.Load()
			l.output.write(in, line)
		}
	}
	lineBuffers.Put(line)
}

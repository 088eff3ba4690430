package accesslog

import (
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/telemetry/format"
)

// Loggers are the access logs of one connection manager or TCP proxy.
type Loggers []*logger

type logger struct {
	// accepts is nil if everything is logged.
	accepts filter
	layout  layout
	// sink is nil until the logger's resource is started.
	sink atomic.Pointer[sink]
	// tokens belongs to the Sinks.
	tokens *atomic.Pointer[format.TokenPlaces]
}

// layout renders one entry, with its line ending.
type layout interface {
	Append(dst []byte, in format.Input) []byte
}

var lineBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Log records a finished exchange or connection. It keeps nothing of in, and never waits
// for a write.
func (ls Loggers) Log(in format.Input) {
	if len(ls) == 0 {
		return
	}
	line := lineBuffers.Get().(*[]byte)
	for _, l := range ls {
		if k := l.sink.Load(); k != nil && (l.accepts == nil || l.accepts(in)) {
			in.Tokens = l.tokens.Load()
			if *line = l.layout.Append((*line)[:0], in); len(*line) > 0 {
				k.add(*line)
			}
		}
	}
	lineBuffers.Put(line)
}

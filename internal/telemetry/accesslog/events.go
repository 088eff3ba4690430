package accesslog

import (
	"sync/atomic"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// EventLog is a file of messages, each a line of JSON. It is buffered and reopened as an access log is.
type EventLog struct{ sink atomic.Pointer[sink] }

// CompileEventLog returns a log that is open from s's start to its release.
// One that cannot be opened is warned of, and stops nothing.
func (ss *Sinks) CompileEventLog(s compile.Scope, path string) *EventLog {
	l := new(EventLog)
	s.OnStart(func() error {
		k, err := ss.acquire(path)
		if err != nil {
			ss.log.Warn("cannot open an event log, so its events are lost; create its folder, or choose another path", "field", string(s.Path()), "error", err)
			return nil
		}
		l.sink.Store(k)
		return nil
	})
	s.OnRelease(func() {
		if k := l.sink.Swap(nil); k != nil {
			ss.release(k)
		}
	})
	return l
}

// Write never waits for the file.
func (l *EventLog) Write(event proto.Message) {
	k := l.sink.Load()
	if k == nil {
		return
	}
	line, err := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(event)
	if err != nil {
		k.counters.failed.Inc()
		return
	}
	k.add(append(line, '\n'))
}

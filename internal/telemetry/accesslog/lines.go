package accesslog

import "github.com/sendling/sendling/internal/compile"

// Lines is a log whose owner renders its lines.
type Lines struct{ output *textOutput }

// Lines compiles a log that goes to stdout, to stderr, or to the file of any other name.
func (ss *Sinks) Lines(s compile.Scope, where string) *Lines {
	switch where {
	case "stdout":
		where = stdoutPath
	case "stderr":
		where = stderrPath
	}
	return &Lines{ss.attach(s, compilePath(s, where), nil)}
}

// Add queues a copy of line, which has its line ending. It never waits for a write.
func (l *Lines) Add(line []byte) {
	if k := l.output.sink.Load(); k != nil {
		k.add(line)
	}
}

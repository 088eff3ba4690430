package listener

import (
	"time"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// connectionLogs are a listener's access logs. They stay open for any chain that outlives the version that made them.
type connectionLogs struct {
	accesslog.Loggers
	resource *compile.Resource
	// holders is under the configuration's lock.
	holders int
}

// compileConnectionLogs returns nil for an empty list.
func compileConnectionLogs(ctx extension.Context, list []*accesslogv3.AccessLog) *connectionLogs {
	if len(list) == 0 {
		return nil
	}
	logs := &connectionLogs{resource: ctx.NewPart()}
	logs.Loggers = ctx.LogSinks.Compile(logs.resource.Scope(), list)
	ctx.Include(logs.resource)
	ctx.OnStart(logs.resource.Start)
	logs.holdFor(ctx.Scope)
	return logs
}

func (logs *connectionLogs) holdFor(s compile.Scope) {
	if logs == nil {
		return
	}
	logs.holders++
	s.OnRelease(func() {
		if logs.holders--; logs.holders == 0 {
			logs.resource.Release()
		}
	})
}

// describe returns what a format string can say of a connection, with whatever its filters have left.
func describe(conn *message.Conn) *message.Info {
	info := conn.Outcome
	if info == nil {
		info = new(message.Info)
	}
	if info.Conn == nil {
		info.Conn, info.State, info.ClientIP = conn, conn.State, socket.AddrPort(conn.RemoteAddr()).Addr()
	}
	return info
}

// logConnection writes the listener's access log for a connection that has ended.
func (s *settings) logConnection(conn *message.Conn, start time.Time, flags message.Flags) {
	if s.accessLogs == nil {
		return
	}
	info := describe(conn)
	info.Start = start
	info.Flags |= flags
	s.accessLogs.Log(format.Input{Info: info, End: time.Now()})
}

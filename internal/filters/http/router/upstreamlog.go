package router

import (
	"errors"
	"slices"
	"sync"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// upstreamLog has an entry for each attempt.
type upstreamLog struct {
	loggers  accesslog.Loggers
	onStream bool
	interval time.Duration
}

// compileUpstreamLog returns nil if there is none.
func compileUpstreamLog(ctx extension.Context, cfg *routerv3.Router) *upstreamLog {
	if len(cfg.GetUpstreamLog()) == 0 {
		return nil
	}
	return &upstreamLog{
		loggers:  ctx.LogSinks.Compile(ctx.Scope.Field("upstream_log"), cfg.GetUpstreamLog()),
		onStream: cfg.GetUpstreamLogOptions().GetFlushUpstreamLogOnUpstreamStream(),
		interval: cfg.GetUpstreamLogOptions().GetUpstreamLogFlushInterval().AsDuration(),
	}
}

// loggedCluster logs what is sent to it.
type loggedCluster struct {
	extension.Cluster
	log *upstreamLog
}

func (c loggedCluster) Send(req *message.Request, opts extension.SendOptions) (*message.Response, error) {
	start := time.Now()
	resp, err := c.Cluster.Send(req, opts)
	if errors.Is(err, message.ErrNoHealthyUpstream) {
		return nil, err
	}
	entry := &attemptEntry{log: c.log, in: describeAttempt(req, start)}
	if c.log.onStream && req.Info.Upstream.LocalAddr != nil {
		entry.write(datav3.AccessLogType_UpstreamPoolReady)
	}
	if err != nil {
		entry.end(err, nil)
		return nil, err
	}
	// An upstream may echo a credential, and no filter has blanked that yet.
	entry.blind = req.AddSecrets != nil ||
		slices.ContainsFunc(req.Header.Fields(), func(f message.Field) bool { return f.Secrecy == message.Credential })
	entry.in.Response = &message.Response{Status: resp.Status, ContentLength: resp.ContentLength}
	if !entry.blind {
		entry.in.Response.Header = resp.Header.Clone()
	}
	if resp.Body == nil {
		entry.end(nil, nil)
		return resp, nil
	}
	entry.startTicking()
	resp.Body = &loggedBody{Body: resp.Body, entry: entry}
	return resp, nil
}

// describeAttempt copies the request, which filters and later attempts go on to change.
func describeAttempt(req *message.Request, start time.Time) format.Input {
	info := req.Info.Clone()
	info.Start, info.Flags, info.Details = start, 0, ""
	// As in Envoy, the directions are those of the upstream's connection.
	info.BytesSent.Store(info.BytesReceived.Swap(0))
	return format.Input{Info: info, Request: &message.Request{
		Method: req.Method, Scheme: req.Scheme, Authority: req.Authority, Path: req.Path, Upgrade: req.Upgrade,
		Header: req.Header.Clone(), ContentLength: req.ContentLength, Info: info,
	}}
}

// attemptEntry is one attempt, as the log sees it.
type attemptEntry struct {
	log *upstreamLog
	// blind keeps the response's headers and trailers from the log.
	blind bool

	mu    sync.Mutex
	in    format.Input
	timer *time.Timer
}

func (e *attemptEntry) write(occasion datav3.AccessLogType) {
	e.in.LogType = occasion
	e.log.loggers.Log(e.in)
}

func (e *attemptEntry) startTicking() {
	if e.log.interval <= 0 {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.timer = time.AfterFunc(e.log.interval, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.in.End.IsZero() {
			e.write(datav3.AccessLogType_UpstreamPeriodic)
			e.timer.Reset(e.log.interval)
		}
	})
}

// end writes the last entry. Only the first call counts.
func (e *attemptEntry) end(err error, trailer *message.Header) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.in.End.IsZero() {
		return
	}
	if e.timer != nil {
		e.timer.Stop()
	}
	if reset, ok := errors.AsType[*message.UpstreamError](err); ok {
		e.in.Info.Flags |= reset.Reason.Flag()
	} else if errors.Is(err, message.PerTryTimeout) || errors.Is(err, message.RouteTimeout) {
		e.in.Info.Flags |= message.UpstreamRequestTimeout
	}
	if e.in.End = time.Now(); !e.blind {
		e.in.Trailer = trailer
	}
	e.write(datav3.AccessLogType_UpstreamEnd)
}

type loggedBody struct {
	message.Body
	entry *attemptEntry
}

func (b *loggedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	b.entry.in.Info.BytesReceived.Add(int64(len(chunk)))
	if bodyedit.IsEnd(err) {
		b.entry.end(nil, b.Trailer())
	} else if err != nil {
		b.entry.end(err, nil)
	}
	return chunk, err
}

func (b *loggedBody) Close() {
	b.entry.end(nil, nil)
	b.Body.Close()
}

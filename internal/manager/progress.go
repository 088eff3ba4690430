package manager

import (
	"sync"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// progressLog writes the access log's entries for a request that has not ended.
type progressLog struct {
	logs              accesslog.Loggers
	atStart, atTunnel bool
	interval          time.Duration
	// underWay holds a *ticker for each *message.Request, if there is an interval.
	underWay sync.Map
}

// compileProgressLog returns nil if requests are logged only when they end.
func compileProgressLog(s compile.Scope, cfg *hcmv3.HttpConnectionManager, logs accesslog.Loggers) *progressLog {
	p := &progressLog{logs: logs, atStart: cfg.GetFlushAccessLogOnNewRequest(), interval: cfg.GetAccessLogFlushInterval().AsDuration()}
	if options := cfg.GetAccessLogOptions(); options != nil {
		if p.atStart || p.interval > 0 {
			s.Field("access_log_options").Warn(
				"flush_access_log_on_new_request and access_log_flush_interval beside it are left out; move them into access_log_options")
		}
		p.atStart, p.atTunnel = options.GetFlushAccessLogOnNewRequest(), options.GetFlushLogOnTunnelSuccessfullyEstablished()
		p.interval = options.GetAccessLogFlushInterval().AsDuration()
	}
	if len(logs) == 0 || !p.atStart && !p.atTunnel && p.interval == 0 {
		return nil
	}
	return p
}

func (p *progressLog) begin(req *message.Request) {
	if p.atStart {
		p.logs.Log(format.Input{Request: req, Info: req.Info, LogType: datav3.AccessLogType_DownstreamStart})
	}
	if p.interval > 0 {
		t := &ticker{log: p, live: req.Info, seen: snapshot(req, nil)}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.timer = time.AfterFunc(p.interval, t.tick)
		p.underWay.Store(req, t)
	}
}

func (p *progressLog) respond(req *message.Request, resp *message.Response) {
	if p.atTunnel && req.AcceptsTunnel(resp.Status) {
		p.logs.Log(format.Input{Request: req, Response: resp, Info: req.Info, LogType: datav3.AccessLogType_DownstreamTunnelSuccessfullyEstablished})
	}
	if found, ok := p.underWay.Load(req); ok {
		t := found.(*ticker)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.seen = snapshot(req, resp)
	}
}

// end returns once no more entries can come.
func (p *progressLog) end(req *message.Request) {
	if found, ok := p.underWay.LoadAndDelete(req); ok {
		t := found.(*ticker)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.timer.Stop()
		t.live = nil
	}
}

// ticker logs one request from a copy, since the request itself belongs to the filters' goroutine.
type ticker struct {
	log   *progressLog
	mu    sync.Mutex
	timer *time.Timer
	seen  format.Input
	// live is read for its byte counts alone. It is nil once the request has ended.
	live *message.Info
}

func (t *ticker) tick() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.live == nil {
		return
	}
	t.seen.Info.BytesReceived.Store(t.live.BytesReceived.Load())
	t.seen.Info.BytesSent.Store(t.live.BytesSent.Load())
	t.log.logs.Log(t.seen)
	t.timer.Reset(t.log.interval)
}

// snapshot copies what a log can show. resp may be nil.
func snapshot(req *message.Request, resp *message.Response) format.Input {
	info := req.Info.Clone()
	in := format.Input{Info: info, LogType: datav3.AccessLogType_DownstreamPeriodic, Request: &message.Request{
		Method: req.Method, Scheme: req.Scheme, Authority: req.Authority, Path: req.Path, Upgrade: req.Upgrade,
		Header: req.Header.Clone(), ContentLength: req.ContentLength, Info: info,
	}}
	if resp != nil {
		in.Response = &message.Response{Status: resp.Status, Header: resp.Header.Clone(), ContentLength: resp.ContentLength, Local: resp.Local}
	}
	return in
}

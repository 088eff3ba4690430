package tcpproxy

import (
	"sync"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// progress says when a connection is logged before its end.
type progress struct {
	atStart, onConnected bool
	interval             time.Duration
}

func compileProgress(s compile.Scope, cfg *tcpproxyv3.TcpProxy) progress {
	older := progress{onConnected: cfg.GetFlushAccessLogOnConnected(), interval: cfg.GetAccessLogFlushInterval().AsDuration()}
	options := cfg.GetAccessLogOptions()
	if options == nil {
		return older
	}
	if older != (progress{}) {
		s.Field("access_log_options").Fail(
			"flush_access_log_on_connected or access_log_flush_interval is set beside it too", "move those into access_log_options")
	}
	return progress{
		atStart:     options.GetFlushAccessLogOnStart(),
		onConnected: options.GetFlushAccessLogOnConnected(),
		interval:    options.GetAccessLogFlushInterval().AsDuration(),
	}
}

// logWhileRelaying is for a connection that has its upstream, of whose info only the byte
// counts change until stop is called.
func (f *filter) logWhileRelaying(info *message.Info) (stop func()) {
	if f.progress.onConnected {
		f.loggers.Log(format.Input{Info: info, LogType: datav3.AccessLogType_TcpUpstreamConnected})
	}
	if f.progress.interval <= 0 || len(f.loggers) == 0 {
		return func() {}
	}
	return every(f.progress.interval, func() { f.loggers.Log(format.Input{Info: info, LogType: datav3.AccessLogType_TcpPeriodic}) })
}

// every calls do at each interval, and never once stop has returned.
func every(interval time.Duration, do func()) (stop func()) {
	stopped := make(chan struct{})
	var ticking sync.WaitGroup
	ticking.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-stopped:
				return
			case <-ticker.C:
				do()
			}
		}
	})
	return func() {
		close(stopped)
		ticking.Wait()
	}
}

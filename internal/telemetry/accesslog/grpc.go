package accesslog

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	grpcv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/grpc/v3"
	servicev3 "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const (
	defaultBatchSize     = 16 << 10
	defaultFlushInterval = time.Second
)

func grpcTables() []support.Table {
	return []support.Table{
		support.Honour(&grpcv3.HttpGrpcAccessLogConfig{}, "common_config",
			"additional_request_headers_to_log", "additional_response_headers_to_log", "additional_response_trailers_to_log"),
		support.Honour(&grpcv3.TcpGrpcAccessLogConfig{}, "common_config"),
		support.Honour(&grpcv3.CommonGrpcAccessLogConfig{}, "log_name", "grpc_service", "buffer_flush_interval", "buffer_size_bytes",
			"filter_state_objects_to_log", "custom_tags").
			Only("transport_api_version", "AUTO", "V3").
			Harmless("a stream is reopened whenever there is something to send", "grpc_stream_retry_policy"),
	}
}

// streamKey is what loggers must agree on to share a stream.
type streamKey struct {
	logName string
	// service is an encoded GrpcService.
	service string
	// tcp keeps the two kinds of entry apart, as a stream may carry only one.
	tcp bool
}

// grpcOutput sends entries to an access log service.
type grpcOutput struct {
	tcp      bool
	extra    format.ExtraFields
	patience patience
	// stream is nil until the logger's resource is started.
	stream atomic.Pointer[stream]
}

func (o *grpcOutput) write(in format.Input, scratch *[]byte) {
	st := o.stream.Load()
	if st == nil {
		return
	}
	var entry proto.Message
	if o.tcp {
		entry = in.TCPEntry(o.extra)
	} else {
		entry = in.HTTPEntry(o.extra)
	}
	var err error
	if *scratch, err = (proto.MarshalOptions{}).MarshalAppend((*scratch)[:0], entry); err != nil || !st.queue.add(*scratch, o.patience) {
		st.dropped.Inc()
	}
}

func (ss *Sinks) compileHTTPService(s compile.Scope, cfg *grpcv3.HttpGrpcAccessLogConfig) output {
	return ss.compileService(s.Field("common_config"), cfg.GetCommonConfig(), &grpcOutput{extra: format.ExtraFields{
		RequestHeaders:   lowerCase(cfg.GetAdditionalRequestHeadersToLog()),
		ResponseHeaders:  lowerCase(cfg.GetAdditionalResponseHeadersToLog()),
		ResponseTrailers: lowerCase(cfg.GetAdditionalResponseTrailersToLog()),
	}})
}

func lowerCase(names []string) []string {
	lower := make([]string, len(names))
	for i, name := range names {
		lower[i] = strings.ToLower(name)
	}
	return lower
}

func (ss *Sinks) compileService(s compile.Scope, cfg *grpcv3.CommonGrpcAccessLogConfig, o *grpcOutput) output {
	o.patience = compilePatience(s, cfg.GetBufferSizeBytes(), cfg.GetBufferFlushInterval())
	o.extra.StateKeys, o.extra.Tags = cfg.GetFilterStateObjectsToLog(), format.CompileTags(s.Field("custom_tags"), cfg.GetCustomTags())
	srv := ss.dialer.GRPC(s.Field("grpc_service"), cfg.GetGrpcService())
	if srv == nil {
		return nil
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(cfg.GetGrpcService())
	if err != nil {
		s.Field("grpc_service").Fail("the value is not a valid GrpcService", "check that its text is valid Unicode")
		return nil
	}
	key := streamKey{cfg.GetLogName(), string(encoded), o.tcp}
	s.OnStart(func() error {
		st, err := ss.acquireStream(key, srv)
		o.stream.Store(st)
		return err
	})
	s.OnRelease(func() {
		if st := o.stream.Load(); st != nil {
			ss.releaseStream(st)
		}
	})
	return o
}

// compilePatience takes the fields of the message at s.
func compilePatience(s compile.Scope, size *wrapperspb.UInt32Value, interval *durationpb.Duration) patience {
	p := patience{size: int(compile.Uint32(size, defaultBatchSize)), interval: compile.Duration(interval, defaultFlushInterval)}
	if p.size > maxMessage {
		p.size = maxMessage
		s.Field("buffer_size_bytes").Harmless(fmt.Sprintf("entries are sent once they fill %d MiB", maxMessage>>20))
	}
	return p
}

func (ss *Sinks) acquireStream(key streamKey, srv *controlplane.Service) (*stream, error) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.closed {
		return nil, errors.New("the proxy is shutting down")
	}
	st := ss.byKey[key]
	if st == nil {
		st = newStream(key, srv, ss.log, ss.root.Sub("access_logs").Sub("grpc_access_log"))
		st.identifier = &servicev3.StreamAccessLogsMessage_Identifier{Node: ss.node, LogName: key.logName}
		ss.byKey[key] = st
		ss.sending.Go(st.run)
	}
	st.users++
	return st, nil
}

func (ss *Sinks) releaseStream(st *stream) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if st.users--; st.users == 0 {
		delete(ss.byKey, st.key)
		st.stop()
	}
}

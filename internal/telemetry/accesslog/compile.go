package accesslog

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	filev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/file/v3"
	grpcv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/grpc/v3"
	otelv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/open_telemetry/v3"
	streamv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/stream/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/otlp"
)

const defaultFormat = `[%START_TIME%] "%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%" ` +
	`%RESPONSE_CODE% %RESPONSE_FLAGS% %BYTES_RECEIVED% %BYTES_SENT% %DURATION% ` +
	`%RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" "%REQ(USER-AGENT)%" ` +
	`"%REQ(X-REQUEST-ID)%" "%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%"` + "\n"

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return append(slices.Concat(format.Tables(), otlp.Tables(), filterTables(), grpcTables(), otelTables()),
		support.Honour(&accesslogv3.AccessLog{}, "name", "filter", "typed_config"),
		support.Honour(&filev3.FileAccessLog{}, "path", "format", "json_format", "typed_json_format", "log_format"),
		support.Honour(&streamv3.StdoutAccessLog{}, "log_format"),
		support.Honour(&streamv3.StderrAccessLog{}, "log_format"),
	)
}

// Compile compiles a list of access logs. s is the list's position. Their files are opened
// when its resource is started, and closed when no resource needs them.
func (ss *Sinks) Compile(s compile.Scope, list []*accesslogv3.AccessLog) Loggers {
	var loggers Loggers
	for i, cfg := range list {
		s := s.Index(i)
		l := &logger{tokens: &ss.tokens, panics: ss.Panics}
		if cfg.GetFilter() != nil {
			l.accepts = compileFilter(s.Field("filter"), cfg.GetFilter(), ss.node)
		}
		if l.output = ss.compileOutput(s, cfg.GetTypedConfig()); l.output != nil {
			loggers = append(loggers, l)
		}
	}
	return loggers
}

// WatchRequestDuration returns a function that reports whether any log compiled since shows %REQUEST_DURATION%.
func (ss *Sinks) WatchRequestDuration() (isShown func() bool) {
	before := ss.requestDurations.Load()
	return func() bool { return ss.requestDurations.Load() > before }
}

// Conceal keeps what clients send in these places out of every access log, once the
// resource of s is started. It goes by configuration, as a request may be answered before
// the filter that knows the places has run. It is never undone, so that a request that
// outlives its listener is covered too.
func (ss *Sinks) Conceal(s compile.Scope, places format.TokenPlaces) {
	s.OnStart(func() error {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		known := cmp.Or(ss.tokens.Load(), new(format.TokenPlaces))
		ss.tokens.Store(&format.TokenPlaces{Headers: union(known.Headers, places.Headers), Params: union(known.Params, places.Params)})
		return nil
	})
}

// Tokens returns the places that Conceal was given, for whoever else renders a [format.Input].
func (ss *Sinks) Tokens() *format.TokenPlaces { return ss.tokens.Load() }

func union(a, b []string) []string {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}

func (ss *Sinks) attach(s compile.Scope, path string, layout layout) *textOutput {
	o := &textOutput{layout: layout}
	s.OnStart(func() error {
		k, err := ss.acquire(path)
		if err != nil {
			return fmt.Errorf("%s: cannot open the access log: %w", s.Path(), err)
		}
		o.sink.Store(k)
		return nil
	})
	s.OnRelease(func() {
		if k := o.sink.Load(); k != nil {
			ss.release(k)
		}
	})
	return o
}

// compileOutput returns nil if it refuses the logger. log is the AccessLog's position.
func (ss *Sinks) compileOutput(log compile.Scope, packed *anypb.Any) output {
	var (
		file   filev3.FileAccessLog
		stdout streamv3.StdoutAccessLog
		stderr streamv3.StderrAccessLog
		http   grpcv3.HttpGrpcAccessLogConfig
		tcp    grpcv3.TcpGrpcAccessLogConfig
		otel   otelv3.OpenTelemetryAccessLogConfig
	)
	const fix = `set "@type" to a FileAccessLog, StdoutAccessLog, StderrAccessLog, OpenTelemetryAccessLogConfig, ` +
		`HttpGrpcAccessLogConfig or TcpGrpcAccessLogConfig`
	switch s := log.Field("typed_config"); {
	case packed.MessageIs(&file):
		if compile.Unpack(s, packed, &file) {
			return ss.attach(log, compilePath(s.Field("path"), file.GetPath()), ss.compileFileLayout(s, &file))
		}
	case packed.MessageIs(&stdout):
		if compile.Unpack(s, packed, &stdout) {
			return ss.attach(log, stdoutPath, ss.compileLayout(s.Field("log_format"), stdout.GetLogFormat()))
		}
	case packed.MessageIs(&stderr):
		if compile.Unpack(s, packed, &stderr) {
			return ss.attach(log, stderrPath, ss.compileLayout(s.Field("log_format"), stderr.GetLogFormat()))
		}
	case packed.MessageIs(&http):
		if compile.Unpack(s, packed, &http) {
			return ss.compileHTTPService(s, &http)
		}
	case packed.MessageIs(&tcp):
		if compile.Unpack(s, packed, &tcp) {
			return ss.compileService(s.Field("common_config"), tcp.GetCommonConfig(), &grpcOutput{tcp: true})
		}
	case packed.MessageIs(&otel):
		if compile.Unpack(s, packed, &otel) {
			return ss.compileOpenTelemetry(s, &otel)
		}
	case packed.GetTypeUrl() == "":
		s.Fail("no type is given", fix)
	default:
		s.Failf(fix, "type %s is not supported as an access log", compile.TypeName(packed))
	}
	return nil
}

// compilePath returns the name under which loggers share a file.
func compilePath(s compile.Scope, path string) string {
	if path == "" || path == stdoutPath || path == stderrPath {
		return path // The walk refuses an empty one.
	}
	folder := filepath.Dir(path)
	if info, err := os.Stat(folder); err != nil {
		s.Failf("create the folder, or name another", "the log's folder cannot be used: %v", err)
	} else if !info.IsDir() {
		s.Failf("name a file in a folder", "%s is not a folder", folder)
	} else if info, err := os.Stat(path); err == nil && info.IsDir() {
		s.Failf("name a file in it", "%s is a folder", path)
	}
	if absolute, err := filepath.Abs(path); err == nil {
		return absolute
	}
	return path
}

func (ss *Sinks) compileFileLayout(s compile.Scope, cfg *filev3.FileAccessLog) layout {
	switch {
	case cfg.GetFormat() != "":
		return compileText(s.Field("format"), cfg.GetFormat(), ss.formatOptions(s, nil))
	case cfg.GetJsonFormat() != nil:
		return format.CompileJSON(s.Field("json_format"), cfg.GetJsonFormat(), ss.formatOptions(s, nil))
	case cfg.GetTypedJsonFormat() != nil:
		return format.CompileJSON(s.Field("typed_json_format"), cfg.GetTypedJsonFormat(), ss.formatOptions(s, nil))
	}
	return ss.compileLayout(s.Field("log_format"), cfg.GetLogFormat())
}

func (ss *Sinks) compileLayout(s compile.Scope, cfg *corev3.SubstitutionFormatString) layout {
	opts := ss.formatOptions(s, cfg.GetFormatters())
	opts.OmitEmpty = cfg.GetOmitEmptyValues()
	switch chosen := cfg.GetFormat().(type) {
	case *corev3.SubstitutionFormatString_TextFormat:
		return compileText(s.Field("text_format"), chosen.TextFormat, opts)
	case *corev3.SubstitutionFormatString_TextFormatSource:
		s = s.Field("text_format_source")
		text, _ := compile.DataSource(s, chosen.TextFormatSource)
		return compileText(s, string(text), opts)
	case *corev3.SubstitutionFormatString_JsonFormat:
		return format.CompileJSON(s.Field("json_format"), chosen.JsonFormat, opts)
	}
	return format.Compile(s, defaultFormat)
}

// formatOptions takes the formatters of the message at s.
func (ss *Sinks) formatOptions(s compile.Scope, formatters []*corev3.TypedExtensionConfig) format.Options {
	opts := format.CheckFormatters(s.Field("formatters"), formatters)
	opts.ForLog, opts.CEL.Node = true, ss.node
	opts.OnRequestDuration = func() { ss.requestDurations.Add(1) }
	return opts
}

func compileText(s compile.Scope, text string, opts format.Options) layout {
	if text != "" && !strings.HasSuffix(text, "\n") {
		s.Warn("the format does not end in a newline, so entries will run together")
	}
	return format.CompileText(s, text, opts)
}

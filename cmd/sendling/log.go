package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"google.golang.org/grpc/grpclog"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

func (c *commandLine) openLog() (*slog.Logger, error) {
	level, err := logging.ParseLevel(c.LogLevel)
	if err != nil {
		return nil, fmt.Errorf("--log-level: %w", err)
	}
	components, err := logging.ParseComponentLevels(c.ComponentLogLevel)
	if err != nil {
		return nil, fmt.Errorf("--component-log-level: %w", err)
	}
	format, err := logging.ParseFormat(c.LogFormat)
	if err != nil {
		return nil, fmt.Errorf("--log-format: %w", err)
	}
	handler := format.NewHandler(os.Stderr, level)
	if c.LogPath != "" {
		if err := handler.UseFile(c.LogPath); err != nil {
			return nil, fmt.Errorf("--log-path: %w", err)
		}
	}
	log := slog.New(handler)
	levels := logging.LevelsOf(log)
	for _, component := range components {
		if levels.Has(component.Component) {
			levels.Set(component.Component, component.Level)
		} else {
			log.Debug("--component-log-level names a component that logs nothing here", "name", component.Component)
		}
	}
	return log, nil
}

// adoptLogFormat returns the log in the format of the bootstrap's application_log_config, if it has one.
func (c *commandLine) adoptLogFormat(flags *pflag.FlagSet, bootstrap *config.Bootstrap, log *slog.Logger) (*slog.Logger, error) {
	cfg := bootstrap.Proto().GetApplicationLogConfig().GetLogFormat()
	if cfg == nil {
		return log, nil
	}
	at := bootstrap.Locate("application_log_config.log_format")
	if flags.Changed("log-format") {
		log.Warn(at + ": left out, since --log-format is given")
		return log, nil
	}
	pattern := cfg.GetTextFormat()
	if cfg.GetJsonFormat() != nil {
		encoded, _ := json.Marshal(cfg.GetJsonFormat().AsMap()) // What came from a Struct always encodes.
		if pattern = string(encoded); strings.Contains(pattern, "%v") || strings.Contains(pattern, "%_") {
			log.Warn(at + ": left out, since a message could break out of its JSON string; write %j for the message")
			return log, nil
		}
	}
	if _, err := logging.ParseFormat(pattern); err != nil {
		log.Warn(at + ": left out: " + err.Error())
		return log, nil
	}
	c.LogFormat = pattern
	return c.openLog()
}

// spoolLog keeps anything from waiting for the log's reader, and must come before the first use of gRPC.
// It takes in the libraries' lines too, which would go straight to standard error and could hold up a shutdown.
func spoolLog(log *slog.Logger) (flush func()) {
	slog.SetDefault(log)
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, slog.NewLogLogger(log.Handler(), slog.LevelError).Writer()))
	return logging.Spool(log)
}

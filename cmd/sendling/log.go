package main

import (
	"fmt"
	"log/slog"
	"os"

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

// Package logging writes the proxy's own log in the shape of Envoy's.
package logging

import (
	"fmt"
	"log/slog"
	"math"
	"strings"
)

// Envoy's levels that slog lacks.
const (
	levelTrace    = slog.LevelDebug - 4
	levelCritical = slog.LevelError + 4
	levelOff      = slog.Level(math.MaxInt32)
)

// ParseLevel returns the level that Envoy calls name.
func ParseLevel(name string) (slog.Level, error) {
	switch strings.ToLower(name) {
	case "trace":
		return levelTrace, nil
	case "debug":
		return slog.LevelDebug, nil
	case "info":
		return slog.LevelInfo, nil
	case "warning", "warn":
		return slog.LevelWarn, nil
	case "error":
		return slog.LevelError, nil
	case "critical":
		return levelCritical, nil
	case "off":
		return levelOff, nil
	}
	return 0, fmt.Errorf("%q is not a log level; use trace, debug, info, warning, error, critical or off", name)
}

func levelName(level slog.Level) string {
	switch {
	case level < slog.LevelDebug:
		return "trace"
	case level < slog.LevelInfo:
		return "debug"
	case level < slog.LevelWarn:
		return "info"
	case level < slog.LevelError:
		return "warning"
	case level < levelCritical:
		return "error"
	}
	return "critical"
}

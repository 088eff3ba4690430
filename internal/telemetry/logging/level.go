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

// ComponentLevel is the level for one component.
type ComponentLevel struct {
	Component string
	Level     slog.Level
}

// ParseComponentLevels reads a list such as "upstream:debug,config:trace".
func ParseComponentLevels(list string) (levels []ComponentLevel, err error) {
	for item := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' }) {
		component, name, ok := strings.Cut(strings.TrimSpace(item), ":")
		if !ok || component == "" {
			return nil, fmt.Errorf("%q is not a component and a level; write a list such as upstream:debug,config:trace", item)
		}
		level, err := ParseLevel(name)
		if err != nil {
			return nil, err
		}
		levels = append(levels, ComponentLevel{component, level})
	}
	return levels, nil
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
	case level < levelOff:
		return "critical"
	}
	return "off"
}

package logging

import (
	"log/slog"
	"sync"
)

// Levels holds the level of each component. It is safe for concurrent use.
type Levels struct {
	mu         sync.Mutex
	fallback   slog.Level
	components map[string]*slog.LevelVar
}

func newLevels(level slog.Level) *Levels {
	l := &Levels{fallback: level, components: make(map[string]*slog.LevelVar)}
	// These can be set before anything has logged under them.
	for _, component := range []string{"admin", "config", "http", "jwt", "listener", mainComponent, "secret", "upstream"} {
		l.of(component)
	}
	return l
}

// ownName returns the component that covers one of Envoy's.
func ownName(name string) string {
	switch name {
	case "conn_handler", "connection":
		return "listener"
	case "http2", "router":
		return "http"
	case "dns", "hc", "health_checker", "pool":
		return "upstream"
	case "grpc", "rds", "runtime":
		return "config"
	case "credential_injector", "oauth2":
		return "secret"
	}
	return name
}

func (l *Levels) of(component string) *slog.LevelVar {
	l.mu.Lock()
	defer l.mu.Unlock()
	level := l.components[component]
	if level == nil {
		level = new(slog.LevelVar)
		level.Set(l.fallback)
		l.components[component] = level
	}
	return level
}

// Has reports whether name is a component, or Envoy's name for a part of one.
func (l *Levels) Has(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.components[ownName(name)] != nil
}

// Set changes the level of one component.
func (l *Levels) Set(name string, level slog.Level) { l.of(ownName(name)).Set(level) }

// SetAll changes the level of every component.
func (l *Levels) SetAll(level slog.Level) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.fallback = level
	for _, component := range l.components {
		component.Set(level)
	}
}

// Names returns the name of each component's level.
func (l *Levels) Names() map[string]string {
	l.mu.Lock()
	defer l.mu.Unlock()
	names := make(map[string]string, len(l.components))
	for component, level := range l.components {
		names[component] = levelName(level.Level())
	}
	return names
}

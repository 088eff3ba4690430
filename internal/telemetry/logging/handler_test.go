package logging_test

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

type hidden string

func (hidden) LogValue() slog.Value { return slog.StringValue("[redacted]") }

func TestLines(t *testing.T) {
	tests := map[string]func(*slog.Logger){
		`[info][main] ready port=80 token=[redacted]`: func(l *slog.Logger) { l.Info("ready", "port", 80, "token", hidden("a")) },
		`[warning][sds] failed a=1 tls.peer.name=b tls.error="no luck"`: func(l *slog.Logger) {
			l.With("component", "sds", "a", 1).WithGroup("tls").Warn("failed", slog.Group("peer", "name", "b"), "error", errors.New("no luck"))
		},
		`[error][a\rb] one\n[two]\x1b\u2028é "k\n"="v\nx=y" empty=""`: func(l *slog.Logger) {
			l.Error("one\n[two]\x1b\u2028é", "component", "a\rb", "k\n", "v\nx=y", "empty", "")
		},
	}
	for want, write := range tests {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			write(slog.New(logging.NewHandler(&out, slog.LevelInfo)))
			if want := time.Now().Format("[2006-01-02 15:04:05.000]") + want + "\n"; out.String() != want {
				t.Errorf("wrote %q, want %q", out.String(), want)
			}
		})
	}
}

func TestLevels(t *testing.T) {
	for name, want := range map[string]int{"trace": 4, "debug": 4, "info": 3, "warn": 2, "warning": 2, "error": 1, "critical": 0, "off": 0} {
		level, err := logging.ParseLevel(name)
		if err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		log := slog.New(logging.NewHandler(&out, level))
		for _, level := range []slog.Level{slog.LevelDebug, slog.LevelInfo, slog.LevelWarn, slog.LevelError} {
			log.Log(t.Context(), level, "message")
		}
		if got := strings.Count(out.String(), "\n"); got != want {
			t.Errorf("%s lets %d lines through, want %d", name, got, want)
		}
	}
	if _, err := logging.ParseLevel("loud"); err == nil || !strings.Contains(err.Error(), "use trace") {
		t.Errorf("error = %v, want the levels listed", err)
	}
}

package logging_test

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

func formatted(t *testing.T, pattern string, write func(*slog.Logger)) string {
	t.Helper()
	format, err := logging.ParseFormat(pattern)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	write(slog.New(format.NewHandler(&out, slog.LevelInfo)))
	return out.String()
}

func TestFormatFlags(t *testing.T) {
	record := slog.NewRecord(time.Date(2026, 1, 2, 15, 4, 5, 6007008, time.FixedZone("", 3600)), slog.LevelWarn, "a\n\"b\"", 0)
	for pattern, want := range map[string]string{
		"%Y-%m-%dT%T.%fZ%z\t%l\tenvoy %n": "2026-01-02T15:04:05.006007Z+01:00\twarning\tenvoy main",
		"%L%m%d %H:%M:%S.%e %F %E":        "W0102 15:04:05.006 006007008 1767362645",
		"%v|%_|%j":                        `a\n"b"|a\n"b"|a\n\"b\"`,
		"%^[%8l][%-8l][%=8n][%3!l]%$ 1%%": "[ warning][warning ][  main  ][war] 1%",
	} {
		if got := formatted(t, pattern, func(l *slog.Logger) { _ = l.Handler().Handle(t.Context(), record) }); got != want+"\n" {
			t.Errorf("%q gives %q, want %q", pattern, got, want)
		}
	}
	for _, pattern := range []string{"%q", "100%", "%-l"} {
		if _, err := logging.ParseFormat(pattern); err == nil {
			t.Errorf("%q is accepted", pattern)
		}
	}
}

func TestJSONFormatStaysJSON(t *testing.T) {
	const message = "one\n\"two\"\\\x1b"
	line := formatted(t, `{"msg":"%j","caller":"%g:%#","thread":%t}`, func(l *slog.Logger) { l.Info(message, "k", "a b") })
	var got struct {
		Msg, Caller string
		Thread      int
	}
	if err := json.Unmarshal([]byte(line), &got); err != nil {
		t.Fatalf("%v in %s", err, line)
	}
	if got.Msg != message+` k="a b"` || got.Thread != os.Getpid() || !regexp.MustCompile(`^logging/format_test.go:\d+$`).MatchString(got.Caller) {
		t.Errorf("got %+v", got)
	}
}

func TestComponentLevels(t *testing.T) {
	got := formatted(t, "%n %v", func(main *slog.Logger) {
		levels, upstream := logging.LevelsOf(main), main.With("component", "upstream")
		upstream.Debug("hidden")
		levels.Set("pool", slog.LevelDebug)
		upstream.With("a", 1).Debug("shown")
		main.Debug("hidden")
		levels.SetAll(slog.LevelError)
		upstream.Warn("hidden")
		main.With("component", "new").Warn("hidden")
		main.Error("shown")
	})
	if want := "upstream shown a=1\nmain shown\n"; got != want {
		t.Errorf("wrote %q, want %q", got, want)
	}
	for _, list := range []string{"http", ":debug", "http:loud"} {
		if _, err := logging.ParseComponentLevels(list); err == nil {
			t.Errorf("%q is accepted", list)
		}
	}
}

func TestAFailedReopenKeepsTheOldFile(t *testing.T) {
	root := t.TempDir()
	folder, moved := filepath.Join(root, "logs"), filepath.Join(root, "moved")
	if err := os.Mkdir(folder, 0o700); err != nil {
		t.Fatal(err)
	}
	handler := logging.NewHandler(os.Stderr, slog.LevelInfo)
	if err := handler.UseFile(filepath.Join(folder, "log")); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(folder, moved); err != nil {
		t.Fatal(err)
	}
	logging.Reopen(slog.New(handler))
	if text, _ := os.ReadFile(filepath.Join(moved, "log")); !strings.Contains(string(text), "cannot reopen the log") {
		t.Errorf("the old file holds %q", text)
	}
}

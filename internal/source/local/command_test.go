//go:build unix

package local_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestACommandRunsInTheDirectoryWithoutAShell(t *testing.T) {
	bench := sourcetest.Bench{Directory: t.TempDir()}
	script := "#!/bin/sh\necho noise >&2\nprintf '{\"a\": {\"b\": \"%s\"}, \"expires_in\": 60}' \"$1$(cat suffix)\"\n"
	for name, content := range map[string]string{"mint": script, "suffix": "!"} {
		if err := os.WriteFile(filepath.Join(bench.Directory, name), []byte(content), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	value := sourcetest.Next(t, bench.Start(t, `command: {run: [./mint, "$HOME;x"], json_field: a.b}`), nil)
	if left := time.Until(value.Expires()); value.Text() != "$HOME;x!" || left <= 0 || left > time.Minute {
		t.Errorf("got %q, with %v left", value.Text(), left)
	}
	if got := sourcetest.Next(t, bench.Start(t, `command: {run: [echo, '{"token": 1}']}`), nil).Text(); got != `{"token": 1}` {
		t.Errorf("without json_field, got %q", got)
	}
}

func TestACommandThatFails(t *testing.T) {
	for config, want := range map[string]string{
		`run: [sh, -c, "echo hunter2; echo hunter2 >&2; exit 3"]`: "exit status 3",
		`run: ["true"]`:                       "printed nothing",
		`run: ["yes", hunter2]`:               "more than 1 MiB",
		`run: [echo, hunter2], json_field: a`: "not a JSON object",
		`run: [./absent]`:                     "no such file",
	} {
		err := sourcetest.Lack(t, sourcetest.Bench{}.Start(t, "command: {"+config+"}"))
		if !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", config, err, want)
		}
	}
}

func TestATimeoutEndsWhatTheCommandStarted(t *testing.T) {
	bench := sourcetest.Bench{Directory: t.TempDir()}
	pipe := filepath.Join(bench.Directory, "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	feed := bench.Start(t, `command: {run: [sh, -c, "(sleep 20; echo survived) > pipe & wait"], timeout: 0.5s}`)
	// The pipe ends when the child does.
	reader, err := os.Open(pipe)
	if err != nil {
		t.Fatal(err)
	}
	if err := os.Remove(pipe); err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	if said, err := io.ReadAll(reader); err != nil || len(said) > 0 {
		t.Errorf("the child said %q; error %v", said, err)
	}
	if err := sourcetest.Lack(t, feed); !strings.Contains(err.Error(), "did not finish within 500ms") {
		t.Errorf("got %v", err)
	}
}

func TestMistakesInACommand(t *testing.T) {
	for config, want := range map[string]string{
		``:                                "no program is named",
		`run: ["mint --key hunter2"]`:     "no shell splits it",
		`run: [echo], timeout: 0s`:        "no program could finish",
		`run: [echo], json_field: "a..b"`: "not a dotted path",
	} {
		_, err := sourcetest.Bench{}.Compile(t, "it: {command: {"+config+"}}")
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", config, err, want)
		}
	}
}

// Package e2e tests the built binary, with stock Envoy configuration, against peers that
// we did not write: net/http, grpc-go, go-control-plane and h2spec.
package e2e

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// patience bounds every wait. It is long because a passing test never uses it up.
const patience = time.Minute

var binDir string

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them than there are cores can run at once. The flag overrides this.
	err := flag.Set("test.parallel", strconv.Itoa(max(6, runtime.GOMAXPROCS(0))))
	if err != nil {
		panic(err)
	}
	if binDir, err = os.MkdirTemp("", "sendling-e2e-"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(binDir)
	m.Run()
}

var buildSendling = sync.OnceValues(func() (string, error) {
	// Go caches a test's result until a file that the test looked at changes.
	err := filepath.WalkDir("..", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "bin") {
			return filepath.SkipDir
		}
		return err
	})
	if err != nil {
		return "", err
	}
	args := []string{"build", "-o", filepath.Join(binDir, "sendling")}
	if raceEnabled() {
		args = append(args, "-race")
	}
	if output, err := exec.Command("go", append(args, "../cmd/sendling")...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("go build: %w\n%s", err, output)
	}
	return args[2], nil
})

func raceEnabled() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// sendling returns a command that runs the binary, which has the race detector if the tests do.
func sendling(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(must(buildSendling())(t), args...)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	return cmd
}

// must unwraps a result: must(os.ReadFile(name))(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// eventually polls until holds is true. It slows down, so that a long wait leaves the CPU to others.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); {
		waited := time.Since(start)
		if waited > patience {
			t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(min(max(waited/16, 5*time.Millisecond), 50*time.Millisecond))
	}
}

// receive takes the next value from c, or its closing.
func receive[T any](t *testing.T, what string, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(patience):
		t.Fatalf("gave up waiting for %s", what)
		panic("unreachable")
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %#v, want %#v", what, got, want)
	}
}

func wantContains(t *testing.T, what, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%s lacks %q:\n%s", what, part, text)
		}
	}
}

// writeFile creates a file in a folder of the test's, and returns its path.
func writeFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// socketPath returns a path for a Unix socket. Those of t.TempDir can be too long for one.
func socketPath(t *testing.T) string {
	return filepath.Join(must(os.MkdirTemp(binDir, ""))(t), "socket") //nolint:usetesting // see above
}

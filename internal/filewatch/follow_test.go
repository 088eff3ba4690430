package filewatch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func write(name, content string) error {
	return errors.Join(os.MkdirAll(filepath.Dir(name), 0o700), os.WriteFile(name, []byte(content), 0o600))
}

func relink(target, link string) error {
	return errors.Join(os.Symlink(target, link+".tmp"), os.Rename(link+".tmp", link))
}

// The poll is out of play here, so only a notification can pass the test.
func TestEveryWayOfReplacingAFileNotifies(t *testing.T) {
	plain := func() error { return write("dir/token", "old") }
	tests := []struct {
		name          string
		setUp, change func() error
		directories   []string
	}{
		{name: "write in place", setUp: plain, change: func() error { return write("dir/token", "new") }},
		{name: "rename", setUp: plain, change: func() error { return errors.Join(write("new", "new"), os.Rename("new", "dir/token")) }},
		{name: "directory replaced", setUp: plain, change: func() error { return os.Rename("dir", "old") }},
		{name: "directory appears", setUp: func() error { return nil }, change: plain},
		{
			name: "Kubernetes volume",
			setUp: func() error {
				return errors.Join(write("dir/..1/token", "old"), write("dir/..2/token", "new"),
					os.Symlink("..1", "dir/..data"), os.Symlink("..data/token", "dir/token"))
			},
			change: func() error { return relink("..2", "dir/..data") },
		},
		{
			name: "linked directory swapped",
			setUp: func() error {
				return errors.Join(write("v1/token", "old"), write("v2/token", "new"), os.Symlink("v1", "dir"))
			},
			change: func() error { return relink("v2", "dir") },
		},
		{
			name: "write behind a link",
			setUp: func() error {
				return errors.Join(write("far/real", "old"), os.Mkdir("dir", 0o700), os.Symlink("../far/real", "dir/token"))
			},
			change: func() error { return write("far/real", "new") },
		},
		{
			name: "watched directory", directories: []string{"signals"},
			setUp:  func() error { return errors.Join(plain(), os.Mkdir("signals", 0o700)) },
			change: func() error { return write("signals/done", "") },
		},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			must(t, tt.setUp())
			w := New(slog.New(slog.DiscardHandler))
			defer w.Close()
			seen := new(Snapshot)
			_, _ = seen.Read("dir/token")
			interest := w.newInterest()
			if !w.update(interest, locate(seen, tt.directories)) {
				t.Skip("the system has no file notifications to spare")
			}
			must(t, tt.change())
			select {
			case <-interest.wake:
			case <-time.After(time.Minute):
				t.Error("no notification came")
			}
			if w.drop(interest); len(w.watched) > 0 || len(w.notifier.WatchList()) > 0 {
				t.Errorf("still watching %v, %v", w.watched, w.notifier.WatchList())
			}
		})
	}
}

func TestNeighboursAndLinkLoopsAreNoConcern(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err, write(dir+"/token", "x"), os.Symlink("loop", dir+"/loop"))
	seen := new(Snapshot)
	_, _ = seen.Read(dir + "/token")
	_, _ = seen.Read(dir + "/loop")
	p := locate(seen, nil)
	for name, want := range map[string]bool{"/token": true, "/loop": true, "/access.log": false} {
		if got := p.concern(fsnotify.Event{Name: dir + name, Op: fsnotify.Write}); got != want {
			t.Errorf("concern(%s) = %t, want %t", name, got, want)
		}
	}
}

// follow polls name, as when inotify is exhausted, and returns a way to see what was applied.
func follow(t *testing.T, name string) (applied func() []string) {
	w := New(slog.New(slog.DiscardHandler))
	w.openNotifier = func() (*fsnotify.Watcher, error) { return nil, errors.New("too many open files") }
	seen := new(Snapshot)
	_, _ = seen.Read(name)
	var mu sync.Mutex
	var contents []string
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	running.Go(func() {
		w.Follow(ctx, Target{Seen: seen}, func(s *Snapshot) bool {
			data, err := s.Read(name)
			if err != nil {
				data = []byte("unreadable")
			}
			mu.Lock()
			defer mu.Unlock()
			contents = append(contents, string(data))
			return err == nil
		})
	})
	t.Cleanup(func() {
		cancel()
		running.Wait()
		w.Close()
	})
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(contents)
	}
}

func TestOnlySettledContentIsApplied(t *testing.T) {
	const removed = "(removed)"
	type step struct {
		content string
		lasts   time.Duration
	}
	// The first poll is at 500 ms, so each test's first step is seen.
	tests := []struct {
		name  string
		steps []step
		want  []string
	}{
		{"a change", []step{{"new", time.Second}}, []string{"new"}},
		{"the same bytes", []step{{"old", 3 * time.Second}}, nil},
		{"empty while a command runs", []step{{"", 900 * time.Millisecond}, {"new", time.Second}}, []string{"new"}},
		{"empty and back", []step{{"\n", 900 * time.Millisecond}, {"old", time.Second}}, nil},
		{"emptied for good", []step{{"", 2 * time.Second}}, []string{""}},
		{"written in pieces", []step{{"n", 80 * time.Millisecond}, {"ne", 80 * time.Millisecond}, {"new", time.Second}}, []string{"new"}},
		{"removed for an instant", []step{{removed, 50 * time.Millisecond}, {"new", time.Second}}, []string{"new"}},
		{"removed for long", []step{{removed, time.Minute}, {"new", time.Second}}, []string{"unreadable", "new"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			name := filepath.Join(t.TempDir(), "token")
			synctest.Test(t, func(t *testing.T) {
				must(t, write(name, "old"))
				applied := follow(t, name)
				time.Sleep(499 * time.Millisecond)
				for _, step := range tt.steps {
					if step.content == removed {
						must(t, os.Remove(name))
					} else {
						must(t, write(name, step.content))
					}
					time.Sleep(step.lasts)
				}
				if got := applied(); !slices.Equal(got, tt.want) {
					t.Errorf("applied %q, want %q", got, tt.want)
				}
			})
		})
	}
}

func TestAFileThatNeverRests(t *testing.T) {
	tests := []struct {
		name      string
		content   func(i int) string
		wantTaken bool
	}{
		{"is taken if it is replaced", func(i int) string { return fmt.Sprintf("token-%03d", i) }, true},
		{"is not taken while it grows", func(i int) string { return strings.Repeat("x", i+1) }, false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			name := filepath.Join(t.TempDir(), "token")
			synctest.Test(t, func(t *testing.T) {
				must(t, write(name, "old"))
				applied := follow(t, name)
				for i := range 100 {
					time.Sleep(49 * time.Millisecond)
					synctest.Wait()
					must(t, write(name, tt.content(i)))
				}
				if got := applied(); (len(got) > 0) != tt.wantTaken {
					t.Errorf("applied %q", got)
				}
			})
		})
	}
}

func TestAPipeIsReadOnce(t *testing.T) {
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	_, err = w.WriteString("token")
	must(t, err, w.Close())
	seen, name := new(Snapshot), fmt.Sprint("/dev/fd/", r.Fd())
	if _, err := seen.Read(name); err != nil {
		t.Skipf("the system cannot name a pipe: %v", err)
	}
	if data, err := seen.reread().Read(name); string(data) != "token" || err != nil {
		t.Errorf("second read = %q, %v; want the first one's bytes", data, err)
	}
}

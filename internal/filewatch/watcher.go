package filewatch

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/sendling/sendling/internal/backoff"
)

// Watcher shares one source of notifications among all the files that it follows. It
// asks the system for that source only when the first file is followed.
type Watcher struct {
	log          *slog.Logger
	openNotifier func() (*fsnotify.Watcher, error)
	open, warn   sync.Once
	dispatcher   sync.WaitGroup
	// notifier is nil if the system had none to give.
	notifier *fsnotify.Watcher

	// watchMu is never taken by the dispatcher, on which the notifier's methods may wait.
	watchMu sync.Mutex
	watched map[string]int

	mu        sync.Mutex
	interests map[*interest]places
}

// interest is one call of Follow.
type interest struct {
	wake chan struct{}
}

// New returns a Watcher that holds nothing of the system's yet.
func New(log *slog.Logger) *Watcher {
	return &Watcher{
		log:          log,
		openNotifier: fsnotify.NewWatcher,
		watched:      make(map[string]int),
		interests:    make(map[*interest]places),
	}
}

// Close gives back what the system lent. Every Follow must have returned.
func (w *Watcher) Close() {
	if w.notifier != nil {
		_ = w.notifier.Close()
	}
	w.dispatcher.Wait()
}

func (w *Watcher) newInterest() *interest {
	w.open.Do(func() {
		notifier, err := w.openNotifier()
		if err != nil {
			w.warnOfPolling(err)
			return
		}
		w.notifier = notifier
		w.dispatcher.Go(w.dispatch)
	})
	return &interest{wake: make(chan struct{}, 1)}
}

func (w *Watcher) warnOfPolling(err error) {
	w.warn.Do(func() {
		w.log.Warn("cannot watch files, so they are polled; on Linux, check the fs.inotify limits and the directory's permissions",
			"error", err, "interval", fastPoll)
	})
}

// update moves an interest to new places, and reports whether all of them will notify.
func (w *Watcher) update(i *interest, now places) (notified bool) {
	if w.notifier == nil {
		return false
	}
	w.mu.Lock()
	before := w.interests[i]
	w.interests[i] = now
	w.mu.Unlock()

	w.watchMu.Lock()
	defer w.watchMu.Unlock()
	notified = true
	for directory := range now.directories {
		w.watched[directory]++
		// Added every time, since a directory that was replaced has lost its watch.
		if err := w.notifier.Add(directory); err != nil {
			notified = false
			if !errors.Is(err, fs.ErrNotExist) {
				w.warnOfPolling(err)
			}
		}
	}
	for directory := range before.directories {
		if w.watched[directory]--; w.watched[directory] == 0 {
			delete(w.watched, directory)
			_ = w.notifier.Remove(directory) // It fails if the directory is gone, and the watch with it.
		}
	}
	return notified
}

func (w *Watcher) drop(i *interest) {
	w.update(i, places{})
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.interests, i)
}

func (w *Watcher) dispatch() {
	for {
		select {
		case event, open := <-w.notifier.Events:
			if !open {
				return
			}
			w.wake(func(p places) bool { return p.concern(event) })
		case _, open := <-w.notifier.Errors:
			if !open {
				return
			}
			// Events were lost.
			w.wake(func(places) bool { return true })
		}
	}
}

func (p places) concern(event fsnotify.Event) bool {
	name := filepath.Clean(event.Name)
	_, isDirectory := p.directories[name]
	return p.entries[name] || isDirectory || event.Has(fsnotify.Create) && p.directories[filepath.Dir(name)]
}

func (w *Watcher) wake(concerned func(places) bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, p := range w.interests {
		if concerned(p) {
			select {
			case i.wake <- struct{}{}:
			default:
			}
		}
	}
}

// wait returns at a notification or after poll, and reports false if ctx ends first.
func (i *interest) wait(ctx context.Context, poll time.Duration) bool {
	// One look serves a burst of events, and a busy directory cannot keep us reading.
	const gather = 10 * time.Millisecond
	select {
	case <-i.wake:
		return backoff.Sleep(ctx, gather) == nil
	case <-time.After(poll):
		return true
	case <-ctx.Done():
		return false
	}
}

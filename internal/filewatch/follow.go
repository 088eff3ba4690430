// Package filewatch follows files through renames, swapped symbolic links and writes in place.
//
// Content alone decides what has changed. The system's notifications only say when to
// look, and a poll covers for those that never come.
package filewatch

import (
	"context"
	"time"

	"github.com/sendling/sendling/internal/backoff"
)

const (
	// slowPoll backs up notifications. fastPoll stands in for them, and retries a failure.
	slowPoll = 5 * time.Second
	fastPoll = 500 * time.Millisecond
	// settleTime is how long files must be left alone before they are taken.
	settleTime = 100 * time.Millisecond
	// blankSettleTime is longer because `command > file` empties the file until the command prints.
	blankSettleTime = time.Second
	// restlessTime is when to stop waiting for files that are rewritten without pause.
	restlessTime = 2 * time.Second
)

// Target is a set of files that are read together.
type Target struct {
	// Seen holds the files as the caller last read them.
	Seen *Snapshot
	// Failed is true if the caller could not use Seen.
	Failed bool
	// Directories are further places in which a change calls for a look at the files.
	Directories []string
	// Poll, if positive, is the longest time between two looks.
	Poll time.Duration
}

// Follow calls apply each time that the files have settled on other content, until ctx
// ends. A file that cannot be read counts as changed once. If apply reports that it
// could not use them, the files are looked at more often until it can.
func (w *Watcher) Follow(ctx context.Context, target Target, apply func(*Snapshot) (ok bool)) {
	interest := w.newInterest()
	defer w.drop(interest)
	seen, failed := target.Seen, target.Failed
	for {
		// Links may lead elsewhere by now. Watching before reading leaves no gap.
		notified := w.update(interest, locate(seen, target.Directories))
		if current := seen.reread(); !current.sameContent(seen) {
			if current = settle(ctx, current); current == nil {
				return
			}
			if !current.sameContent(seen) {
				seen, failed = current, !apply(current)
			}
			continue
		}
		poll := slowPoll
		if failed || !notified {
			poll = fastPoll
		}
		if target.Poll > 0 {
			poll = min(poll, target.Poll)
		}
		if !interest.wait(ctx, poll) {
			return
		}
	}
}

// settle reads until the writer seems to have finished. It returns nil if ctx ends first.
func settle(ctx context.Context, current *Snapshot) *Snapshot {
	var quiet time.Duration
	for waited := settleTime; backoff.Sleep(ctx, settleTime) == nil; waited += settleTime {
		next := current.reread()
		switch {
		case current.untouchedIn(next):
			if quiet += settleTime; quiet >= blankSettleTime || !current.hasBlankFile() {
				return current
			}
		case waited >= restlessTime && !current.hasBlankFile() && !current.growsIn(next):
			return current
		default:
			current, quiet = next, 0
		}
	}
	return nil
}

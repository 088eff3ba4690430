package controlplane

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// lockout is a refusal that stands. Sessions that meet the same one share it, so it is told once.
type lockout struct {
	*refusal
	key      string
	since    time.Time
	sessions int
}

// lockouts reports those of one proxy in its log and gauges.
type lockouts struct {
	log               *slog.Logger
	stats             stats.Scope
	lockedOut, expiry *stats.Gauge

	mu       sync.Mutex
	standing map[string]*lockout
	// releases drop the gauges of the credentials that are blamed now.
	releases []func()
}

func newLockouts(log *slog.Logger, scope stats.Scope) *lockouts {
	return &lockouts{
		log:       log,
		stats:     scope,
		lockedOut: scope.Gauge("locked_out"),
		expiry:    scope.Gauge("credential_expiry"),
		standing:  make(map[string]*lockout),
	}
}

// replace moves a session from old, which may be nil, to the lock-out that r is.
func (l *lockouts) replace(old *lockout, r *refusal) *lockout {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Worded as of the distant past, so that an expiry's passing makes no new lock-out.
	key := r.describe(time.Time{})
	current := l.standing[key]
	if current == nil {
		current = &lockout{refusal: r, key: key, since: time.Now()}
		if old != nil {
			current.since = old.since
		}
		l.standing[key] = current
		l.log.Error("locked out: " + r.describe(time.Now()) + "; a new credential is tried as soon as it comes")
	}
	current.sessions++
	l.leave(old)
	return current
}

// recover takes a session out of a lock-out, which may be nil, because the server has accepted it.
func (l *lockouts) recover(from *lockout) {
	if from == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leave(from) {
		l.log.Info(fmt.Sprintf("no longer locked out of %s", from.server), "lasted", time.Since(from.since).Round(time.Millisecond))
	}
}

// withdraw takes a session that has ended out of a lock-out, which may be nil.
func (l *lockouts) withdraw(from *lockout) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.leave(from)
}

// leave reports whether the session was the last in from. The caller holds mu.
func (l *lockouts) leave(from *lockout) (last bool) {
	if from != nil {
		from.sessions--
		if last = from.sessions == 0; last {
			delete(l.standing, from.key)
		}
	}
	l.setGauges()
	return last
}

func (l *lockouts) setGauges() {
	previous := l.releases
	l.releases = nil
	var earliest int64
	for _, standing := range l.standing {
		for _, c := range standing.credentials {
			var expiry int64
			if !c.expires.IsZero() {
				expiry = c.expires.Unix()
			}
			if earliest == 0 || (expiry != 0 && expiry < earliest) {
				earliest = expiry
			}
			scope, release := l.stats.Sub("credential").Labelled("credential", c.name).Hold()
			scope.Gauge("rejected").Set(1)
			scope.Gauge("expiry").Set(expiry)
			l.releases = append(l.releases, release)
		}
	}
	for _, release := range previous {
		release()
	}
	l.expiry.Set(earliest)
	l.lockedOut.Set(int64(min(len(l.standing), 1)))
}

func (l *lockouts) describe() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lines []string
	for _, standing := range l.standing {
		lines = append(lines, fmt.Sprintf("since %s: %s", standing.since.UTC().Format(time.RFC3339), standing.describe(time.Now())))
	}
	slices.Sort(lines)
	return lines
}

package xds

import (
	"time"
)

// renew starts a time to live afresh or, without one, ends it.
func (h *holding) renew(ttl *time.Duration) {
	h.ends = time.Time{}
	if ttl != nil {
		h.ends = time.Now().Add(*ttl)
	}
}

// reviewLeases removes the resources whose time is up, and sets the timer for the next.
func (t *topic) reviewLeases() {
	var next time.Duration
	anyEnded := false
	for _, h := range t.held {
		if h.expired || h.ends.IsZero() {
			continue
		}
		if left := time.Until(h.ends); left <= 0 {
			h.expired, anyEnded = true, true
		} else if next == 0 || left < next {
			next = left
		}
	}
	t.stopExpiry()
	t.leased = next > 0 || t.anyExpired()
	if next > 0 && !t.abandoned() {
		client := t.feed.client
		t.stopExpiry = client.after(client.ctx, next, t.reviewLeases)
	}
	if anyEnded {
		for _, sub := range t.everyone() {
			sub.expire()
		}
	}
}

// abandoned reports whether the topic can have no subscription again.
func (t *topic) abandoned() bool { return len(t.subscriptions) == 0 && !t.feed.aggregated() }

// resumeVersion returns the version with which to open a stream.
func (t *topic) resumeVersion() string {
	complete := t.hasAllThatIsWatched()
	// Part of a rejected response may be in use, if others share the stream.
	disputed := t.feed.aggregated() && t.latestVersion != t.version
	switch {
	case t.kind == SecretType() && (!complete || disputed) && t.anyUnexpired():
		// A server can tell by its versions which secrets to take back. Two together equal
		// neither, so that no server takes us to be up to date.
		return t.version + "," + t.latestVersion
	case complete:
		return t.version
	}
	return ""
}

func (t *topic) hasAllThatIsWatched() bool {
	if len(t.subscriptions) == 0 || t.hasWildcard() && !t.whole || t.anyExpired() {
		return false
	}
	for name := range t.watched {
		if t.held[name] == nil {
			return false
		}
	}
	return true
}

func (t *topic) anyUnexpired() bool {
	for _, h := range t.held {
		if !h.expired {
			return true
		}
	}
	return false
}

func (t *topic) anyExpired() bool {
	for _, h := range t.held {
		if h.expired {
			return true
		}
	}
	return false
}

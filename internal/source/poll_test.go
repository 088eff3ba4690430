package source_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

// provider stands behind {url: {url: NAME}}, and issues numbered tokens.
type provider struct {
	mu      sync.Mutex
	life    time.Duration
	latency time.Duration
	err     error
	asked   []time.Time
}

func (p *provider) set(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func (p *provider) fetches() int {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.asked)
}

func (p *provider) fetch(prefix string) (*source.Value, error) {
	p.mu.Lock()
	p.asked = append(p.asked, time.Now())
	text, latency, err := fmt.Sprint(prefix, len(p.asked)), p.latency, p.err
	var expires time.Time
	if p.life != 0 {
		expires = time.Now().Add(p.life)
	}
	p.mu.Unlock()
	time.Sleep(latency)
	return source.NewText(text, expires), err
}

func benchOf(providers map[string]*provider) sourcetest.Bench {
	return sourcetest.Bench{Drivers: []source.Driver{source.NewDriver("url", func(c source.Context, cfg *secretsv1.TokenUrl) source.Plan {
		var bearer *source.Feed
		if cfg.GetBearer() != nil {
			bearer = c.Field("bearer").Text(cfg.GetBearer())
		}
		return source.Plan{Gives: source.Text, Fetch: func(context.Context) (*source.Value, error) {
			if bearer != nil {
				if _, err := bearer.Need(); err != nil {
					return nil, err
				}
			}
			return providers[cfg.GetUrl()].fetch(cfg.GetUrl())
		}}
	})}}
}

func start(t *testing.T, p *provider, settings string) *source.Feed {
	t.Helper()
	feed := benchOf(map[string]*provider{"t": p}).Start(t, "{url: {url: t}, "+settings+"}")
	synctest.Wait()
	return feed
}

func text(feed *source.Feed) string {
	synctest.Wait()
	if value, ok := feed.Load(); ok {
		return value.Text()
	}
	return "none"
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func TestFetchesAreSpacedByLifeAndInterval(t *testing.T) {
	for name, c := range map[string]struct {
		life, least, most time.Duration
		settings          string
	}{
		"half of the life":       {life: time.Hour, least: 27 * time.Minute, most: 33 * time.Minute},
		"no expiry":              {least: 270 * time.Second, most: 5 * time.Minute},
		"a shorter interval":     {life: time.Hour, settings: "refresh: 1m", least: 54 * time.Second, most: time.Minute},
		"a longer one gives way": {life: time.Minute, settings: "refresh: 1h", least: 27 * time.Second, most: 33 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := &provider{life: c.life}
				start(t, p, c.settings)
				time.Sleep(20 * c.most)
				gaps := make(map[time.Duration]bool)
				for i := 1; i < p.fetches(); i++ {
					gap := p.asked[i].Sub(p.asked[i-1])
					if gaps[gap] = true; gap < c.least || gap > c.most {
						t.Errorf("fetch %d came after %v, want %v to %v", i, gap, c.least, c.most)
					}
				}
				if len(gaps) < 15 {
					t.Errorf("%d different gaps, so there is no jitter", len(gaps))
				}
			})
		})
	}
}

func TestATokenOutlastsAnOutageUntilItExpiresAndNoLonger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &provider{life: time.Hour}
		feed := start(t, p, "")
		told := make(chan struct{}, 1)
		defer feed.Wake(told)()
		p.set(func() { p.err = errors.New("down") })
		time.Sleep(time.Hour - time.Nanosecond)
		wantEqual(t, "just before expiry", text(feed), "t1")
		wantEqual(t, "changes told", len(told), 0)
		time.Sleep(time.Nanosecond)
		wantEqual(t, "at expiry", text(feed), "none")
		wantEqual(t, "changes told", len(told), 1)
		if _, err := feed.Need(); !strings.Contains(fmt.Sprint(err), "down") {
			t.Errorf("the reason is %v", err)
		}
		time.Sleep(time.Hour)
		p.set(func() { p.err = nil })
		time.Sleep(3 * time.Second)
		wantEqual(t, "held soon after the outage", feed.Status().Held, true)
	})
}

func TestRetryAfterHoldsBackRetriesAndRefusalsAlike(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &provider{life: time.Hour}
		feed := start(t, p, "")
		p.set(func() { p.err = source.RetryAfter(errors.New("busy"), time.Minute) })
		<-feed.Refresh("t1")
		time.Sleep(time.Minute - time.Millisecond)
		if feed.Refresh("t1") != nil {
			t.Error("a refusal asked for a fetch during the pause")
		}
		wantEqual(t, "fetches", p.fetches(), 2)
		time.Sleep(time.Millisecond)
		wantEqual(t, "fetches after the pause", p.fetches(), 3)
	})
}

func TestRefusalsShareOneFetchAndAreRateLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &provider{life: time.Hour}
		feed := start(t, p, "")
		p.set(func() { p.latency = time.Second })
		var refused sync.WaitGroup
		for range 50 {
			refused.Go(func() { <-feed.Refresh("t1") })
		}
		refused.Wait()
		wantEqual(t, "token", text(feed), "t2")
		if feed.Refresh("t2") != nil {
			t.Error("a second fetch was allowed at once")
		}
		time.Sleep(renewal.DemandInterval)
		if feed.Refresh("t1") != nil {
			t.Error("the refusal of a token that is replaced asked for a fetch")
		}
		<-feed.Refresh("t2")
		wantEqual(t, "fetches", p.fetches(), 3)
	})
}

func TestWhatAProviderSaysOfAToken(t *testing.T) {
	for name, c := range map[string]struct {
		change func(p *provider)
		want   string
	}{
		"gone":            {func(p *provider) { p.err = source.Gone(errors.New("deleted")) }, "none"},
		"an input's loss": {func(p *provider) { p.err = &source.MissingError{Cause: source.Gone(errors.New("deleted"))} }, "t1"},
		"expired already": {func(p *provider) { p.life = -time.Second }, "t1"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := &provider{life: time.Hour}
				feed := start(t, p, "")
				p.set(func() { c.change(p) })
				<-feed.Refresh("t1")
				wantEqual(t, "token", text(feed), c.want)
				wantEqual(t, "failing", feed.Status().Err != nil, true)
			})
		})
	}
}

func TestAChainFetchesOnlyWhenItsInputCallsForIt(t *testing.T) {
	for name, c := range map[string]struct {
		innerLife time.Duration
		want      int
	}{"a short-lived input": {time.Hour, 1}, "a lasting input": {0, 2}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				inner, outer := &provider{life: c.innerLife, latency: time.Second}, &provider{life: time.Hour}
				set, err := benchOf(map[string]*provider{"inner": inner, "outer": outer}).
					Compile(t, "{a: {url: {url: inner}}, b: {url: {url: outer, bearer: {from: a}}}}")
				if err != nil {
					t.Fatal(err)
				}
				synctest.Wait()
				wantEqual(t, "pending while its input is", set.Lookup("b").Status().Pending, true)
				time.Sleep(time.Second)
				wantEqual(t, "token", text(set.Lookup("b")), "outer1")
				<-set.Lookup("a").Refresh("inner1")
				time.Sleep(time.Second)
				wantEqual(t, "fetches", outer.fetches(), c.want)
			})
		})
	}
}

func TestFirstOfLeavesNoGapBetweenAlternatives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := &provider{life: time.Minute}, &provider{life: 24 * time.Hour}
		feed := benchOf(map[string]*provider{"a": first, "b": second}).Start(t, "first_of: {sources: [{url: {url: a}}, {url: {url: b}}]}")
		wantEqual(t, "preferred", text(feed), "a1")
		first.set(func() { first.err = errors.New("down") })
		time.Sleep(time.Minute - 500*time.Millisecond)
		wantEqual(t, "before the first expires", text(feed), "b1")
		<-feed.Refresh("b1")
		wantEqual(t, "after a refusal", text(feed), "b2")
		first.set(func() { first.err = nil })
		time.Sleep(3 * time.Second)
		wantEqual(t, "back to the preferred", text(feed)[0], 'a')
	})
}

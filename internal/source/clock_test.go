package source

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// sleptThrough returns an end that the wall clock has passed, and the monotonic one has not.
func sleptThrough(t *testing.T) time.Time {
	end := time.Now().Add(-time.Minute)
	(*struct{ wall, monotonic int64 })(unsafe.Pointer(&end)).monotonic += int64(time.Hour)
	if time.Until(end) <= 0 || time.Until(end.Round(0)) > 0 {
		t.Fatal("the layout of time.Time has changed")
	}
	return end
}

func TestATokenEndsWhileTheMachineSleeps(t *testing.T) {
	if !NewText("t", sleptThrough(t)).expired() {
		t.Error("a source's token outlived its expiry")
	}
	store := secret.NewStore(secret.Options{Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root()})
	defer store.Close()
	given := onceOnly{secret.NewToken("t", sleptThrough(t)), make(chan struct{})}
	handle := store.FetchedToken(compiletest.NewResource(t).Scope(), "t", "t", given)
	store.Start()
	<-given.done
	if _, held := handle.Load(); held {
		t.Error("the store's token outlived its expiry")
	}
}

func TestAFetchFallsDueWhileTheMachineSleeps(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if renewal.NewDemand().Rest(ctx, sleptThrough(t), nil); ctx.Err() != nil {
		t.Error("the fetcher went on resting")
	}
}

type onceOnly struct {
	token *secret.Token
	done  chan struct{}
}

func (o onceOnly) Run(_ context.Context, sink secret.TokenSink) {
	sink.Set(o.token)
	close(o.done)
}

// The clock of a test cannot be set, so this one moves the value's end the other way.
func TestAValueThatIsGivenOnceFollowsTheWallClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		value := NewText("t", time.Now().Add(-time.Hour))
		pool := NewPool(Options{Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root(), Drivers: []Driver{
			NewStringDriver("file", func(Context, string) Plan {
				return Plan{Gives: Text, Follow: func(_ context.Context, sink Sink) { sink.Set(value) }}
			}),
		}})
		defer pool.Close()
		resource := compiletest.NewResource(t)
		feed := pool.Compile(resource.Scope(), nil, "").Inline(resource.Scope(), "t", &secretsv1.Source{Kind: &secretsv1.Source_File{}})
		if err := resource.Start(); err != nil || feed.Answer(t.Context()) == nil {
			t.Fatalf("starting gave %v, and the status is %+v", err, feed.Status())
		}
		told := make(chan struct{}, 1)
		defer feed.Wake(told)()
		for _, step := range []time.Duration{2 * time.Hour, -2 * time.Hour, 2 * time.Hour} {
			feed.update(func() bool { value.expires = value.expires.Add(step); return false })
			select {
			case <-told:
			case <-time.After(11 * time.Second):
				t.Fatalf("nobody was told of a step of %v", -step)
			}
			if status := feed.Status(); status.Held != (step > 0) || status.Held != (status.Err == nil) {
				t.Fatalf("after a step of %v, the status is %+v", -step, status)
			}
		}
	})
}

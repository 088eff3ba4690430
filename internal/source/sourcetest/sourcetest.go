// Package sourcetest runs sources in tests.
package sourcetest

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/local"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// patience is how long a test waits for what should happen.
const patience = 30 * time.Second

// Bench compiles sources. Its zero value knows files, variables and the combining kinds.
type Bench struct {
	Drivers   []source.Driver
	Env       map[string]string
	Directory string
	Clusters  source.Clusters
	// Log is the test's own unless it is set.
	Log *slog.Logger
}

// Compile compiles a YAML map of sources by name, and starts them if it is sound. They stop with the test.
func (b Bench) Compile(t testing.TB, yaml string) (*source.Set, error) {
	t.Helper()
	holder := new(secretsv1.Sources)
	doc, err := document.Decode("sources.yaml", indented("secrets:", yaml), holder)
	if err != nil {
		return nil, err
	}
	if b.Log == nil {
		b.Log = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	files := filewatch.New(b.Log)
	pool := source.NewPool(source.Options{
		Log: b.Log, Stats: new(stats.Store).Root(), Files: files, Clusters: b.Clusters, Drivers: append(local.Drivers(), b.Drivers...),
	})
	resource := compile.NewResource(compile.Env{Log: b.Log, LookupEnv: func(name string) (string, bool) {
		value, ok := b.Env[name]
		return value, ok
	}}, "")
	t.Cleanup(func() {
		resource.Release()
		pool.Close()
		files.Close()
	})
	set := pool.Compile(resource.Scope(), holder.GetSecrets(), b.Directory)
	err = doc.Err()
	for _, problem := range resource.Problems() {
		err = errors.Join(err, problem)
	}
	if err != nil {
		return nil, err
	}
	return set, resource.Start()
}

// Start runs one source, given in YAML, and fails the test if it is not sound.
func (b Bench) Start(t testing.TB, yaml string) *source.Feed {
	t.Helper()
	set, err := b.Compile(t, string(indented("it:", yaml)))
	if err != nil {
		t.Fatal(err)
	}
	return set.Lookup("it")
}

func indented(heading, yaml string) []byte {
	text := []byte(heading + "\n ")
	for _, c := range []byte(yaml) {
		if text = append(text, c); c == '\n' {
			text = append(text, ' ')
		}
	}
	return text
}

// Await waits until holds is true. It is asked again whenever the feed tells its watchers.
func Await(t testing.TB, feed *source.Feed, what string, holds func() bool) {
	t.Helper()
	changed := make(chan struct{}, 1)
	defer feed.Wake(changed)()
	for deadline := time.After(patience); !holds(); {
		select {
		case <-changed:
		case <-deadline:
			t.Fatalf("still waiting for %s; the source's status is %+v", what, feed.Status())
		}
	}
}

// Next waits for a value other than last, which may be nil.
func Next(t testing.TB, feed *source.Feed, last *source.Value) (value *source.Value) {
	t.Helper()
	Await(t, feed, "a new value", func() (ok bool) {
		value, ok = feed.Load()
		return ok && value != last
	})
	return value
}

// Lack waits until the feed has answered and has no value, and returns why.
func Lack(t testing.TB, feed *source.Feed) error {
	t.Helper()
	var status source.Status
	Await(t, feed, "a failure", func() bool {
		status = feed.Status()
		return !status.Held && !status.Pending
	})
	return status.Err
}

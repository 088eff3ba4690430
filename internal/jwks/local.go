package jwks

import (
	"context"
	"log/slog"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
)

const keySetFix = `give a JWKS, {"keys": [...]}, with at least one RSA, EC, Ed25519 or oct signing key`

// Local returns the source of a key set that is in the configuration, or in a file that
// is then followed until s is released.
func (c *Cache) Local(s compile.Scope, cfg *corev3.DataSource, p Provider) *Source {
	if name := cfg.GetFilename(); name != "" {
		return c.acquireFile(s.Field("filename"), name)
	}
	return c.compileInline(s, cfg, p)
}

// file keeps one Source filled from a file.
type file struct {
	worker
	name   string
	source Source
	// users is guarded by the Cache's lock.
	users int
}

func (c *Cache) acquireFile(s compile.Scope, name string) *Source {
	c.mu.Lock()
	defer c.mu.Unlock()
	f, ok := c.files[name]
	if !ok {
		f = &file{name: name}
		seen := new(filewatch.Snapshot)
		if err := f.load(seen); err != nil {
			s.Fail(err.Error(), "name a readable file, and in it "+keySetFix)
			return &f.source
		}
		f.work = func(ctx context.Context) { f.follow(ctx, c.watcher, seen, c.opts.Log) }
		c.files[name] = f
	}
	f.users++
	c.launch(&f.worker)
	s.OnRelease(func() { c.releaseFile(f) })
	return &f.source
}

func (c *Cache) releaseFile(f *file) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.users--; f.users == 0 {
		delete(c.files, f.name)
		f.stop()
	}
}

func (f *file) load(files *filewatch.Snapshot) error {
	document, err := files.Read(f.name)
	if err != nil {
		return err
	}
	return f.source.replace(document, time.Time{})
}

func (f *file) follow(ctx context.Context, watcher *filewatch.Watcher, seen *filewatch.Snapshot, log *slog.Logger) {
	watcher.Follow(ctx, filewatch.Target{Seen: seen}, func(files *filewatch.Snapshot) bool {
		if err := f.load(files); err != nil {
			log.Warn("cannot reload the key set; the last keys stay in use", "file", f.name, "error", err)
			return false
		}
		log.Info("reloaded the key set", "file", f.name)
		return true
	})
}

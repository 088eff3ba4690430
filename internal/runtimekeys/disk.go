package runtimekeys

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/textfile"
)

const (
	diskPoll = 250 * time.Millisecond
	// maxDiskDepth also ends a ring of links.
	maxDiskDepth = 16
	maxDiskFiles = 100_000
	maxDiskBytes = compile.MaxFileSize
)

// diskLayer is a tree with a file for each key. It is read again when its root is replaced.
type diskLayer struct {
	store        *Store
	layer        *layer
	root, folder string
	// seen is nil while there is no root.
	seen fs.FileInfo
}

func (st *Store) readDisk(s compile.Scope, cfg *bootstrapv3.RuntimeLayer_DiskLayer, l *layer) {
	if cfg.GetSymlinkRoot() == "" {
		s.Fail("no folder is named", "set symlink_root")
		return
	}
	d := &diskLayer{store: st, layer: l, root: cfg.GetSymlinkRoot(), folder: filepath.Join(cfg.GetSymlinkRoot(), cfg.GetSubdirectory())}
	if cfg.GetAppendServiceCluster() {
		d.folder = filepath.Join(d.folder, st.ctx.ServiceCluster)
	}
	d.rootChanged()
	if err := d.load(func(apply func()) { apply() }); err != nil {
		s.Fail(err.Error(), "correct the tree below symlink_root")
	}
	s.OnStart(func() error {
		st.following.Go(d.follow)
		return nil
	})
}

func (d *diskLayer) follow() {
	for ticks := time.Tick(diskPoll); ; {
		select {
		case <-d.store.closed:
			return
		case <-ticks:
		}
		if !d.rootChanged() {
			continue
		}
		if err := d.load(d.store.ctx.Discovery.Update); err != nil {
			d.store.ctx.Log().Warn("the runtime's disk layer keeps its last values", "layer", d.layer.name, "error", err)
		}
	}
}

// rootChanged looks at the link itself, which may be swapped for another to the same place.
func (d *diskLayer) rootChanged() bool {
	before := d.seen
	d.seen, _ = os.Lstat(d.root)
	if before == nil || d.seen == nil {
		return (before == nil) != (d.seen == nil)
	}
	return !os.SameFile(before, d.seen) || !before.ModTime().Equal(d.seen.ModTime())
}

// load reads the tree, and has underLock apply it. A folder that is missing sets no key.
func (d *diskLayer) load(underLock func(func())) error {
	texts := make(map[string]string)
	// Resolved once, so that a swap during the walk cannot mix two trees.
	folder, err := filepath.EvalSymlinks(d.folder)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		d.store.stats().Counter("override_dir_not_exists").Inc()
		err = nil
	case err == nil:
		d.store.stats().Counter("override_dir_exists").Inc()
		err = readTree(folder, "", maxDiskDepth, &budget{maxDiskFiles, maxDiskBytes}, texts)
	}
	if err != nil {
		d.store.stats().Counter("load_error").Inc()
		return err
	}
	underLock(func() {
		err = d.store.replace(d.layer, &runtimev3.Runtime{Name: d.layer.name}, func(s compile.Scope) entries { return entries{}.modified(s, texts) })
	})
	return err
}

// budget is what is left for the rest of a tree.
type budget struct{ files, bytes int }

func readTree(folder, prefix string, depth int, left *budget, texts map[string]string) error {
	list, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	if left.files -= len(list); depth == 0 || left.files < 0 {
		return fmt.Errorf("at %s the tree is more than %d folders deep or has more than %d files", folder, maxDiskDepth, maxDiskFiles)
	}
	for _, item := range list {
		path := filepath.Join(folder, item.Name())
		info, statErr := os.Stat(path)
		switch {
		case statErr != nil, strings.HasPrefix(item.Name(), ".."): // A dangling link, or the innards of a Kubernetes volume.
		case info.IsDir():
			err = readTree(path, prefix+item.Name()+".", depth-1, left, texts)
		case info.Mode().IsRegular():
			var data []byte
			data, err = compile.ReadFile(path)
			if left.bytes -= len(data); left.bytes < 0 {
				return fmt.Errorf("at %s the tree's files hold more than %d MiB together", path, maxDiskBytes>>20)
			}
			texts[prefix+item.Name()] = withoutComments(string(textfile.Text(data)))
		}
		if err != nil {
			break
		}
	}
	return err
}

func withoutComments(text string) string {
	var kept strings.Builder
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, "#") {
			kept.WriteString(line)
		}
	}
	return textfile.Trim(kept.String())
}

// Close stops following disk layers. It must not be called under the discovery client's lock.
func (st *Store) Close() {
	close(st.closed)
	st.following.Wait()
}

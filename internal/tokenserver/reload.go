package tokenserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
)

// handoverPatience is how long a changed source has to give a value, if the old one has one.
const handoverPatience = 10 * time.Second

var (
	errClosed    = errors.New("the token server has been closed")
	errOvertaken = errors.New("the file changed again while it was being loaded")
)

func (s *Server) followFile(first *File) {
	s.files.Follow(s.ctx, filewatch.Target{Seen: first.seen}, func(files *filewatch.Snapshot) bool {
		// Any other failure has been logged, and the same content would only fail again.
		for errors.Is(s.reload(files), errOvertaken) {
			files = new(filewatch.Snapshot)
		}
		return true
	})
}

// Reload reads the file again. After an error, which is logged too, the old configuration stays.
func (s *Server) Reload() error { return s.reload(new(filewatch.Snapshot)) }

func (s *Server) reload(files *filewatch.Snapshot) error {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	old := s.current.Load()
	next, err := s.prepare(old, files)
	switch {
	case errors.Is(err, errClosed), errors.Is(err, errOvertaken):
		return err
	case err != nil:
		s.reloadFailures.Inc()
		s.stale.Set(1)
		s.env.Log.Error("the configuration was not reloaded, and the old one stays", "error", err.Error())
		return err
	}
	s.current.Store(next)
	s.door.Enforce(next.policy)
	old.release()
	s.reloads.Inc()
	s.stale.Set(0)
	s.env.Log.Info("the configuration was reloaded")
	return nil
}

// prepare returns a generation that runs beside the old, and shares the sources that have not changed.
func (s *Server) prepare(old *generation, files *filewatch.Snapshot) (*generation, error) {
	if s.ctx.Err() != nil {
		return nil, errClosed
	}
	f, err := read(old.file.name, old.file.path, files)
	if err != nil {
		return nil, err
	}
	next, err := compileFile(f, s.pool, s.env, old)
	if err != nil {
		return nil, err
	}
	if err = next.canReplace(old); err == nil {
		err = next.resource.Start()
	}
	if err == nil {
		err = s.awaitHandover(old, next)
	}
	if err != nil {
		next.release()
		return nil, err
	}
	return next, nil
}

func (g *generation) canReplace(old *generation) (err error) {
	const fix = "restart the server to change a listener's address, its mode, or whether it has tls"
	for _, e := range g.endpoints {
		if !slices.Contains(old.endpoints, e) {
			err = errors.Join(err, fmt.Errorf("the listener %q is new or changed; %s", e, fix))
		}
	}
	for _, e := range old.endpoints {
		if !slices.ContainsFunc(g.endpoints, func(other endpoint.Endpoint) bool { return other.String() == e.String() }) {
			err = errors.Join(err, fmt.Errorf("the listener %q is gone; %s", e, fix))
		}
	}
	for _, name := range g.set.Names() {
		// Envoy reads a secret of the wrong kind as an empty one, and an empty bundle as leave to trust anyone.
		if was, is := old.set.Lookup(name), g.set.Lookup(name); was != nil && was.Kind() != is.Kind() {
			err = errors.Join(err, fmt.Errorf("the secret %q was %s, and would be %s; give the new one another name", name, was.Kind(), is.Kind()))
		}
	}
	return err
}

// awaitHandover waits until next has a value for everything that old has one for.
func (s *Server) awaitHandover(old, next *generation) error {
	changed := make(chan struct{}, 1)
	for _, feed := range next.feeds {
		defer feed.Wake(changed)()
	}
	// The next edit may withdraw a grant, and must not wait for this one.
	var following sync.WaitGroup
	defer following.Wait()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	following.Go(func() {
		s.files.Follow(ctx, filewatch.Target{Seen: next.file.seen}, func(*filewatch.Snapshot) bool {
			cancel()
			return true
		})
	})
	for limit := time.After(handoverPatience); ; {
		if next.losses(old) == nil {
			return nil
		}
		select {
		case <-changed:
		case <-limit:
			return next.losses(old)
		case <-ctx.Done():
			if s.ctx.Err() != nil {
				return errClosed
			}
			return errOvertaken
		}
	}
}

func (g *generation) losses(old *generation) (err error) {
	for _, label := range slices.Sorted(maps.Keys(g.feeds)) {
		was, existed := old.feeds[label]
		if is := g.feeds[label].Status(); existed && !is.Held && was.Status().Held {
			err = errors.Join(err, fmt.Errorf("%s has a value now, and its new source gave none in %v: %w; mend that, then save the file or send SIGHUP",
				label, handoverPatience, is.Err))
		}
	}
	return err
}

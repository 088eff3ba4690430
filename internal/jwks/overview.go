package jwks

import (
	"cmp"
	"slices"
	"time"

	"github.com/sendling/sendling/internal/compile"
)

// Overview describes a key set without its keys.
type Overview struct {
	Source string
	// KeyIDs has an entry for each usable key, which is empty if that has no ID.
	KeyIDs []string
	// Fetched and Stale are zero unless the keys were fetched, or are kept in a placeholder's stead.
	Fetched, Stale time.Time
	// Err is the outcome of the last fetch.
	Err error
}

// IDs returns the ID of each key. s may be nil.
func (s *Set) IDs() (ids []string) {
	if s != nil {
		for _, k := range s.keys {
			ids = append(ids, k.id)
		}
	}
	return ids
}

// List has [Cache.Overview] include a key set that is kept elsewhere, until s is released.
func (c *Cache) List(s compile.Scope, describe func() Overview) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listed = append(c.listed, &describe)
	s.OnRelease(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.listed = slices.DeleteFunc(c.listed, func(other *func() Overview) bool { return other == &describe })
	})
}

// Overview lists the key sets in use, by source.
func (c *Cache) Overview() (list []Overview) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.remotes {
		o := r.source.overview(r.endpoint.String())
		if !o.Stale.IsZero() {
			o.Fetched = o.Stale.Add(-r.stalenessLimit)
		}
		r.mu.Lock()
		o.Err = r.outcome
		r.mu.Unlock()
		list = append(list, o)
	}
	for _, f := range c.files {
		list = append(list, f.source.overview("file "+f.name))
	}
	for _, versions := range c.inlines {
		for _, in := range versions {
			o := in.overview()
			if !o.Stale.IsZero() {
				o.Fetched = o.Stale.Add(-c.opts.StalenessLimit)
			}
			list = append(list, o)
		}
	}
	for _, describe := range c.listed {
		list = append(list, (*describe)())
	}
	compare := func(a, b Overview) int {
		return cmp.Or(cmp.Compare(a.Source, b.Source), slices.Compare(a.KeyIDs, b.KeyIDs), a.Fetched.Compare(b.Fetched))
	}
	slices.SortFunc(list, compare)
	return slices.CompactFunc(list, func(a, b Overview) bool { return compare(a, b) == 0 })
}

func (s *Source) overview(origin string) Overview {
	o := Overview{Source: origin, KeyIDs: s.Keys(time.Now()).IDs()}
	if held := s.current.Load(); held != nil {
		o.Stale = held.staleAt
	}
	return o
}

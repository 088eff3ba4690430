// Package staging brings new versions of listeners and clusters into service: each is
// compiled, left to warm while its predecessor serves, and then swapped in.
//
// Everything here runs under the discovery client's lock, unless it says otherwise.
package staging

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// Kind is what a [Set] needs to know of its resources.
type Kind[Config proto.Message, Compiled any] interface {
	// Compile must leave no trace on what is in service. Releasing its resource retires it.
	Compile(ctx extension.Context, name string, cfg Config) Compiled
	// Accepted follows a Compile that found no problem.
	Accepted(name string, v *Version[Config, Compiled])
	// Activate puts a warm version into service, just before its predecessor is released.
	Activate(v *Version[Config, Compiled])
	// Removed takes a name out of service, just before its versions are released.
	Removed(name string)
	// Warming says when the set starts and stops having versions that are not warm.
	Warming(bool)
}

// Stats are the statistics of a [Set], whose names differ by kind.
type Stats struct {
	Added, Modified, Removed, Accepted, Refused *stats.Counter
	Active, Warming                             *stats.Gauge
}

// Set holds the resources of one kind by name. It is an xds.Consumer.
type Set[Config proto.Message, Compiled any] struct {
	noun     string
	kind     Kind[Config, Compiled]
	services *extension.Services
	stats    Stats

	entries map[string]*Entry[Config, Compiled]
	// version is that of the last update.
	version string
	warming int
	// allWarm is closed while nothing is warming.
	allWarm chan struct{}
	warmed  warmed
}

// NewSet returns an empty set of resources that errors call noun.
func NewSet[Config proto.Message, Compiled any](noun string, kind Kind[Config, Compiled], services *extension.Services, stats Stats) *Set[Config, Compiled] {
	s := &Set[Config, Compiled]{
		noun: noun, kind: kind, services: services, stats: stats,
		entries: make(map[string]*Entry[Config, Compiled]), allWarm: make(chan struct{}),
	}
	close(s.allWarm)
	stats.Active.Set(0)
	stats.Warming.Set(0)
	return s
}

// AddStatic compiles a resource of the bootstrap, which is in service at once and for
// good. The caller reports the problems of the resource that it returns, and starts it.
func (s *Set[Config, Compiled]) AddStatic(path compile.Path, name string, cfg Config) *compile.Resource {
	resource, ctx := s.services.Open(path, cfg)
	resource.Name(fmt.Sprintf("%s %q", s.noun, name))
	v := &Version[Config, Compiled]{Config: cfg, Compiled: s.kind.Compile(ctx, name, cfg), Resource: resource, Updated: time.Now()}
	if s.entries[name] != nil {
		ctx.Field("name").Failf("give each "+s.noun+" a name of its own", "another %s has this name", s.noun)
		return resource
	}
	e := &Entry[Config, Compiled]{Name: name, Static: true}
	s.entries[name] = e
	s.stats.Added.Inc()
	s.stats.Accepted.Inc()
	s.activate(e, v)
	return resource
}

// Apply takes each good resource of an update, and returns why it refused the others.
func (s *Set[Config, Compiled]) Apply(update xds.Update) error {
	s.version = update.Version
	// What is removed is retired last, so that a new resource can take over from it.
	var removed []*Entry[Config, Compiled]
	for _, name := range update.Removed {
		if e := s.entries[name]; e != nil && !e.Static {
			delete(s.entries, name)
			removed = append(removed, e)
		}
	}
	var refusals []string
	for _, resource := range update.Changed {
		if err := s.update(resource.Name, cmp.Or(resource.Version, update.Version), resource.Message.(Config)); err != nil {
			s.stats.Refused.Inc()
			refusals = append(refusals, resource.Name+": "+err.Error())
		}
	}
	for _, e := range removed {
		s.remove(e)
	}
	if len(refusals) > 0 {
		// These are Envoy's words, which control planes' tests look for.
		return fmt.Errorf("Error adding/updating %s(s) %s", s.noun, strings.Join(refusals, "\n")) //nolint:staticcheck // see above
	}
	return nil
}

func (s *Set[Config, Compiled]) update(name, info string, cfg Config) error {
	e := s.entries[name]
	switch {
	case name == "":
		return fmt.Errorf("a %s has no name; give each one", s.noun)
	case e == nil:
		e = &Entry[Config, Compiled]{Name: name}
		s.entries[name] = e
	case e.Static:
		return errors.New("the bootstrap defines this name, and what it defines cannot be replaced; use another name")
	}
	return s.replace(e, info, cfg)
}

func (s *Set[Config, Compiled]) replace(e *Entry[Config, Compiled], info string, cfg Config) error {
	name := e.Name
	e.Failure = nil
	switch {
	case e.Warming != nil && proto.Equal(e.Warming.Config, cfg):
		return nil
	case e.Active != nil && proto.Equal(e.Active.Config, cfg):
		s.setWarming(e, nil)
		return nil
	}

	v := &Version[Config, Compiled]{Config: cfg, Info: info, Static: e.Static, Updated: time.Now()}
	var err error
	v.Resource, err = s.services.Admit(s.noun, name, cfg, func(ctx extension.Context) {
		v.Compiled = s.kind.Compile(ctx, name, cfg)
	})
	if err != nil {
		e.Failure = &Failure[Config]{Config: cfg, Info: info, Details: err.Error(), At: v.Updated}
		return err
	}
	if e.Active == nil && e.Warming == nil {
		s.stats.Added.Inc()
	} else {
		s.stats.Modified.Inc()
	}
	s.stats.Accepted.Inc()
	s.kind.Accepted(name, v)
	if !warmup.AllSettled(v.Resource.Gates()) {
		s.setWarming(e, v)
	} else {
		s.activate(e, v)
	}
	return nil
}

func (s *Set[Config, Compiled]) activate(e *Entry[Config, Compiled], v *Version[Config, Compiled]) {
	s.kind.Activate(v)
	previous := e.Active
	e.Active = v
	if previous == nil {
		s.stats.Active.Add(1)
	} else {
		previous.Resource.Release()
	}
	s.setWarming(e, nil)
}

// setWarming discards the version that was warming, unless that has become the active one.
func (s *Set[Config, Compiled]) setWarming(e *Entry[Config, Compiled], v *Version[Config, Compiled]) {
	before := s.warming
	if e.Warming != nil {
		s.warming--
		e.stopWaiting()
		e.stopWaiting = nil
		if e.Warming != e.Active {
			e.Warming.Resource.Release()
		}
	}
	if e.Warming = v; v != nil {
		s.warming++
		s.activateOnceWarm(e, v)
	}
	s.stats.Warming.Set(int64(s.warming))
	switch {
	case before == 0 && s.warming > 0:
		s.allWarm = make(chan struct{})
		s.kind.Warming(true)
	case before > 0 && s.warming == 0:
		close(s.allWarm)
		s.kind.Warming(false)
	}
}

func (s *Set[Config, Compiled]) remove(e *Entry[Config, Compiled]) {
	if e.Active == nil && e.Warming == nil {
		return
	}
	s.stats.Removed.Inc()
	s.kind.Removed(e.Name)
	s.setWarming(e, nil)
	if e.Active != nil {
		s.stats.Active.Add(-1)
		e.Active.Resource.Release()
	}
}

// Entry returns what stands under a name, or nil.
func (s *Set[Config, Compiled]) Entry(name string) *Entry[Config, Compiled] { return s.entries[name] }

// Entries returns every entry, by name.
func (s *Set[Config, Compiled]) Entries() []*Entry[Config, Compiled] {
	return slices.SortedFunc(maps.Values(s.entries), func(a, b *Entry[Config, Compiled]) int { return strings.Compare(a.Name, b.Name) })
}

// Version returns the control plane's name for the last update.
func (s *Set[Config, Compiled]) Version() string { return s.version }

// Gates returns what every version waits or waited for.
func (s *Set[Config, Compiled]) Gates() (gates []*warmup.Gate) {
	for _, e := range s.entries {
		for _, v := range e.Versions() {
			gates = append(gates, v.Resource.Gates()...)
		}
	}
	return gates
}

// WaitWarm returns once nothing is warming. It takes the lock itself.
func (s *Set[Config, Compiled]) WaitWarm(ctx context.Context) error {
	var allWarm <-chan struct{}
	s.services.Discovery.Update(func() { allWarm = s.allWarm })
	select {
	case <-allWarm:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Close releases every version, and takes the lock itself. No update may follow.
func (s *Set[Config, Compiled]) Close() {
	s.services.Discovery.Update(func() {
		for _, e := range s.entries {
			s.setWarming(e, nil)
			if e.Active != nil {
				e.Active.Resource.Release()
			}
		}
	})
	s.warmed.close()
}

package kubernetes

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/source"
)

// selection is a value that is read from the first of some objects to exist.
type selection struct {
	api      *api
	resource resource
	// namespace is empty for the default.
	namespace string
	names     []string
	read      func(*object) (*source.Value, error)
}

func (s selection) plan(gives source.Kind) source.Plan {
	return source.Plan{Gives: gives, Close: s.api.close, Follow: func(ctx context.Context, sink source.Sink) {
		p := &publisher{selection: s, sink: sink, sights: make([]sight, len(s.names))}
		var watchers sync.WaitGroup
		for i, name := range s.names {
			w := &watcher{selection: s, name: name, tell: func(seen sight) { p.update(i, seen) }}
			watchers.Go(func() {
				inputChanged := make(chan struct{}, 1)
				defer sink.Wake(inputChanged)()
				w.run(ctx, inputChanged)
			})
		}
		watchers.Wait()
	}}
}

// sight is what is known of one object.
type sight struct {
	// namespace is empty until the API server has said whether the object exists.
	namespace string
	// object is nil if it does not.
	object *object
	// failure is why this may be out of date.
	failure error
}

// publisher tells the sink what the sights add up to.
type publisher struct {
	selection
	sink source.Sink

	mu     sync.Mutex
	sights []sight
	// version and failure are what was last told.
	version string
	failure error
	// origin is the UID of the object that gave the last good value.
	origin string
}

func (p *publisher) update(i int, seen sight) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sights[i] = seen
	// An object that cannot be seen may exist, so none after it is used.
	var failure error
	var deciding sight
	for _, deciding = range p.sights {
		if failure = cmp.Or(failure, deciding.failure); deciding.namespace == "" || deciding.object != nil {
			break
		}
	}
	if deciding.namespace != "" {
		if version := deciding.version(); version != p.version || failure == nil && p.failure != nil {
			p.version, p.failure = version, nil
			p.publish(deciding)
		}
	}
	if failure != nil && failure != p.failure { //nolint:errorlint // Each attempt's error is told once.
		p.failure = failure
		p.fail(failure)
	}
}

func (s sight) version() string {
	if s.object == nil {
		return "absent"
	}
	return s.object.Metadata.UID + " " + s.object.Metadata.ResourceVersion
}

func (p *publisher) publish(deciding sight) {
	if deciding.object == nil {
		names := deciding.namespace + "/" + strings.Join(p.names, " or "+deciding.namespace+"/")
		p.origin = ""
		p.sink.Withdraw(fmt.Errorf("there is no %s %s", p.resource.kind(), names))
		return
	}
	value, err := p.read(deciding.object)
	if err == nil && !value.Expires().IsZero() && time.Until(value.Expires()) <= 0 {
		err = fmt.Errorf("what %v holds expired at %s; renew it", deciding.object, value.Expires().UTC().Format(time.RFC3339))
	}
	if err == nil {
		p.origin = deciding.object.Metadata.UID
	}
	if err != nil && p.orphaned() {
		p.origin, err = "", source.Gone(err)
	}
	p.sink.Report(value, err)
}

func (p *publisher) fail(err error) {
	if p.orphaned() {
		p.origin, p.version = "", ""
		p.sink.Withdraw(err)
	} else {
		p.sink.Fail(err)
	}
}

// orphaned is true if the last good value came from an object that has been deleted since.
func (p *publisher) orphaned() bool {
	return p.origin != "" && !slices.ContainsFunc(p.sights, func(s sight) bool { return s.object != nil && s.object.Metadata.UID == p.origin })
}

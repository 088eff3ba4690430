// Package catalog holds the secrets that one configuration of the token server can serve.
package catalog

import (
	"errors"
	"fmt"
	"sync"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/kubernetes"
)

// maxObjects bounds the watches that callers can start under each grant with a wildcard.
const maxObjects = 4096

// Objects says where Kubernetes objects come from.
type Objects struct {
	API *secretsv1.KubernetesApi
	// Namespace is that of a name that gives none. It is empty if no objects are served.
	Namespace string
}

// Catalog is the named secrets, and the Kubernetes objects that callers are using. It is safe for concurrent use.
type Catalog struct {
	env     compile.Env
	set     *source.Set
	named   map[string]*Entry
	objects Objects

	mu sync.Mutex
	// watched is by the name as it was asked for. The pool shares one watch among an object's spellings.
	watched map[string]*watch
	// started counts the watches by the grant that started them.
	started map[int]int
	closed  bool
}

type watch struct {
	entry        *Entry
	resource     *compile.Resource
	grant, users int
}

// New returns the catalog of a set.
func New(env compile.Env, set *source.Set, objects Objects) *Catalog {
	c := &Catalog{env: env, set: set, named: make(map[string]*Entry), objects: objects, watched: make(map[string]*watch), started: make(map[int]int)}
	for _, name := range set.Names() {
		c.named[name] = &Entry{Feed: set.Lookup(name), name: name}
	}
	return c
}

// Canonical returns the name by which a secret is granted. It starts nothing.
func (c *Catalog) Canonical(name string) (canonical string, isObject bool) {
	if parsed, ok := kubernetes.ParseName(name); ok && c.named[name] == nil && c.objects.Namespace != "" {
		return parsed.Canonical(c.objects.Namespace), true
	}
	return name, false
}

// Open returns a secret that the grant at a position covers, and keeps it fresh until release is called.
func (c *Catalog) Open(name string, grant int) (entry *Entry, release func(), err error) {
	if entry := c.named[name]; entry != nil {
		return entry, func() {}, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.watched[name]
	if w == nil {
		if w, err = c.startWatch(name, grant); err != nil {
			return nil, nil, err
		}
		c.watched[name] = w
		c.started[grant]++
	}
	w.users++
	return w.entry, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if w.users--; w.users == 0 {
			delete(c.watched, name)
			c.started[w.grant]--
			w.resource.Release()
		}
	}, nil
}

func (c *Catalog) startWatch(name string, grant int) (*watch, error) {
	switch {
	case c.closed:
		return nil, errors.New("the configuration has been replaced")
	case c.started[grant] >= maxObjects:
		return nil, fmt.Errorf("%d Kubernetes objects are being watched under its grant already", maxObjects)
	}
	canonical, _ := c.Canonical(name)
	resource := compile.NewResource(c.env, "")
	feed := c.set.Inline(resource.Scope(), canonical, &secretsv1.Source{
		Kind: &secretsv1.Source_KubernetesTls{KubernetesTls: &secretsv1.KubernetesTls{Name: canonical, Api: c.objects.API}},
	})
	var err error
	if problems := resource.Problems(); len(problems) > 0 {
		err = problems[0]
	} else {
		err = resource.Start()
	}
	if err != nil {
		resource.Release()
		return nil, err
	}
	return &watch{entry: &Entry{Feed: feed, name: name}, resource: resource, grant: grant}, nil
}

// Close must come before the set's release. Watches last until their users let go, so that
// the next catalog can take them over.
func (c *Catalog) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
}

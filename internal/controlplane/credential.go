package controlplane

import (
	"context"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/userpath"
)

// source is a compiled DataSource: a file that is read for each use, or fixed data.
type source struct {
	// name is the file's, or else the field's.
	name   string
	isFile bool
	data   []byte
}

// compileSource gives a source with no data for a DataSource that is not set.
func compileSource(parent compile.Scope, field string, cfg *corev3.DataSource) source {
	switch name := cfg.GetFilename(); {
	case cfg.GetSpecifier() == nil:
		return source{name: field}
	case name == "":
		data, _ := compile.DataSource(parent.Field(field), cfg)
		return source{name: field, data: data}
	case userpath.IsPasted(name):
		parent.Field(field).Field("filename").Fail("it holds a file's content, not its name", "use inline_string")
		return source{name: field}
	default:
		return source{name: name, isFile: true}
	}
}

func (s source) isSet() bool { return s.isFile || len(s.data) > 0 }

func (s source) read() ([]byte, error) {
	if s.isFile {
		return compile.ReadFile(s.name)
	}
	return s.data, nil
}

// ownCredential is one that a GrpcService gives, rather than a cluster's secret.
type ownCredential struct {
	// The first source gives it its name.
	sources []source
	inspect func() compile.CredentialState
	// exchange, if set, gives the token, and takes the place of inspect.
	exchange func() Exchanged
}

func tokenCredential(from source) ownCredential {
	return ownCredential{sources: []source{from}, inspect: func() compile.CredentialState {
		token, err := readToken(from)
		return compile.CredentialState{Kind: compile.TokenCredential, Held: err == nil, Expires: tokentext.Expiry(token)}
	}}
}

// followed is an ownCredential whose files are being watched.
type followed struct {
	ownCredential

	mu      sync.Mutex
	changed chan struct{}
	since   time.Time
}

// follow notices every change to c from now until ctx, which derives from d's, ends.
func (d *Dialer) follow(ctx context.Context, c ownCredential) *followed {
	f := &followed{ownCredential: c, changed: make(chan struct{})}
	if c.exchange != nil {
		d.followExchange(ctx, f)
		return f
	}
	seen := new(filewatch.Snapshot)
	for _, from := range c.sources {
		if from.isFile {
			_, _ = seen.Read(from.name) // One that is missing is watched all the same.
		}
	}
	if seen.Len() > 0 {
		target := filewatch.Target{Seen: seen, Failed: !c.inspect().Held}
		d.spawn(func() {
			d.opts.Files.Follow(ctx, target, func(*filewatch.Snapshot) bool {
				f.announce()
				return c.inspect().Held
			})
		})
	}
	return f
}

func (f *followed) announce() {
	f.mu.Lock()
	defer f.mu.Unlock()
	close(f.changed)
	f.changed, f.since = make(chan struct{}), time.Now()
}

func (f *followed) Name() string { return f.sources[0].name }

func (f *followed) Changed() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.changed
}

func (f *followed) State() compile.CredentialState {
	state := f.inspect()
	f.mu.Lock()
	defer f.mu.Unlock()
	state.Since = f.since
	return state
}

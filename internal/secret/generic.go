package secret

import (
	"fmt"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
)

// staticGeneric is a generic secret of the bootstrap. Only its users know whether it is a
// token or a key, so it has an entry for each way that it is read.
type staticGeneric struct {
	secret *tlsv3.Secret
	// faulty is true if the definition was refused, which its users need not repeat.
	faulty bool
	// keeper holds the entry kept, so that the secret's files are followed while it has no user.
	keeper *compile.Resource
	kept   identity
}

// defineGeneric takes the secret for a token if it can be one, and otherwise for a key.
func (st *Store) defineGeneric(s compile.Scope, secret *tlsv3.Secret) {
	if st.generics[secret.GetName()] != nil {
		failDefinedTwice(s, tokenKind{}.Field(), secret.GetName())
		return
	}
	g, files := &staticGeneric{secret: secret}, new(filewatch.Snapshot)
	trial := s.NewPart()
	tokenKind{}.Build(trial.Scope(), &inputs{files: files}, secret)
	if len(trial.Problems()) == 0 {
		keep[Token](st, s, tokenKind{}, g, files)
	} else {
		keep[Key](st, s, keyKind{}, g, files)
	}
	st.generics[secret.GetName()] = g
	s.OnRelease(func() {
		delete(st.generics, secret.GetName())
		g.keeper.Release()
	})
}

// keep makes the entry of k's kind the one that g holds. If it is new, its problems go to s.
func keep[T Value](st *Store, s compile.Scope, k kind[T], g *staticGeneric, files *filewatch.Snapshot) {
	if g.keeper != nil {
		defer g.keeper.Release()
	}
	g.keeper, g.kept = s.NewPart(), identify(static, k, g.secret.GetName())
	acquire(st, g.keeper.Scope(), k, g.kept, func(e *entry[T]) bool {
		g.faulty = !e.configure(s.Field(k.Field()), g.secret, files)
		return true
	})
}

// readAs gives a user at s the secret as k's kind, or tells it why that cannot be.
func readAs[T Value](st *Store, s compile.Scope, k kind[T], g *staticGeneric) *Handle[T] {
	name := g.secret.GetName()
	if g.faulty {
		return &Handle[T]{name: name}
	}
	st.mu.Lock()
	// A pipe cannot be read again, so a new entry starts from what was last read, and follows from there.
	files, unused := st.entries[g.kept].entry.lastRead(), st.entries[g.kept].users == 1
	st.mu.Unlock()

	id, sound := identify(static, k, name), true
	e := acquire(st, s, k, id, func(e *entry[T]) bool {
		report := compile.NewResource(e.env, "")
		sound = e.configure(report.Scope().Field(k.Field()), g.secret, files)
		for _, problem := range report.Problems() {
			s.Field("name").Fail(fmt.Sprintf("secret %q: %s: %s", name, problem.Path, problem.Cause), problem.Fix)
		}
		return sound
	})
	if sound && unused && id != g.kept {
		// Or a token that nobody uses would complain when a key's file turns binary.
		keep(st, s, k, g, files)
	}
	e.await(s, 0)
	return &e.handle
}

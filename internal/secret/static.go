package secret

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/userpath"
)

// Define adds one of static_resources.secrets, until s is released. It must precede any
// use of the name. As in Envoy, secrets of different kinds may share one.
func (st *Store) Define(s compile.Scope, secret *tlsv3.Secret) {
	if secret.GetName() == "" {
		s.Fail("the secret has no name", "set name")
		return
	}
	switch secret.GetType().(type) {
	case *tlsv3.Secret_GenericSecret:
		st.defineGeneric(s, secret)
	case *tlsv3.Secret_TlsCertificate:
		define[Certificate](st, s, certificateKind{}, secret)
	case *tlsv3.Secret_ValidationContext:
		define[Trust](st, s, trustKind{}, secret)
	case *tlsv3.Secret_SessionTicketKeys:
		define[TicketKeys](st, s, ticketKeysKind{}, secret)
	case nil:
		s.Fail("the secret has no content", "set generic_secret, tls_certificate or validation_context")
	}
}

func define[T Value](st *Store, s compile.Scope, k kind[T], secret *tlsv3.Secret) {
	isNew := false
	acquire(st, s, k, identity{origin: static, kind: k.Field(), name: secret.GetName()}, func(e *entry[T]) bool {
		isNew = true
		e.configure(s.Field(k.Field()), secret, new(filewatch.Snapshot))
		// Kept even if faulty, or each user would add that the name is unknown.
		return true
	})
	if !isNew {
		failDefinedTwice(s, k.Field(), secret.GetName())
	}
}

func failDefinedTwice(s compile.Scope, kind, name string) {
	s.Field("name").Failf("give each its own name", "another %s is named %q", kind, name)
}

func lookUp[T Value](st *Store, s compile.Scope, k kind[T], name string) *Handle[T] {
	if from, ok := st.offered(name); ok {
		return takeOffer(st, s, k, name, from)
	}
	if g := st.generics[name]; g != nil && k.Field() == (tokenKind{}).Field() {
		return readAs(st, s, k, g)
	}
	e := acquire(st, s, k, identify(static, k, name), func(*entry[T]) bool {
		st.failUnknown(s.Field("name"), k.Field(), name)
		return false
	})
	e.await(s, 0)
	return &e.handle
}

// failUnknown reports a name that is not a static secret of the wanted kind. The caller holds mu.
func (st *Store) failUnknown(s compile.Scope, kind, name string) {
	cause := fmt.Sprintf("no static secret is named %q", name)
	if len(st.offers) > 0 {
		cause = fmt.Sprintf("no static secret or source is named %q", name)
	}
	var choices []string
	for id := range st.entries {
		switch {
		case id.origin != static:
		case id.kind == kind:
			choices = append(choices, fmt.Sprintf("%q", id.name))
		case id.name == name:
			cause = fmt.Sprintf("static secret %q is a %s, and a %s is needed here", name, id.kind, kind)
		}
	}
	for offered, from := range st.offers {
		if from.supply.Field() == kind {
			choices = append(choices, fmt.Sprintf("%q", offered))
		}
	}
	fix := fmt.Sprintf("define it as a %s in static_resources.secrets, or add sds_config", kind)
	if len(choices) > 0 {
		slices.Sort(choices)
		fix = fmt.Sprintf("use one of %s, %s", strings.Join(slices.Compact(choices), ", "), fix)
	}
	s.Fail(cause, fix)
}

func anonymous[T Value](st *Store, s compile.Scope, k kind[T], secret *tlsv3.Secret) *Handle[T] {
	digest, err := digestOf(secret)
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
		return new(Handle[T])
	}
	id := identity{origin: inline, kind: k.Field(), name: secret.GetName(), detail: string(digest[:])}
	e := acquire(st, s, k, id, func(e *entry[T]) bool { return e.configure(s, secret, new(filewatch.Snapshot)) })
	e.await(s, 0)
	return &e.handle
}

func digestOf(msg proto.Message) ([sha256.Size]byte, error) {
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(msg)
	return sha256.Sum256(encoded), err
}

func inlineName(source *corev3.DataSource) string {
	if name := source.GetFilename(); name != "" && !userpath.IsPasted(name) {
		return name
	}
	return "inline"
}

// configure gives a new entry a definition from configuration, and reports whether it is
// sound. s is the position of the Secret's member.
func (e *entry[T]) configure(s compile.Scope, secret *tlsv3.Secret, files *filewatch.Snapshot) bool {
	a := e.try(secret, files)
	a.reportAt(s)
	if a.failed() {
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	d := &definition{secret: secret}
	e.adopt(d, a)
	e.follow(d, a)
	return true
}

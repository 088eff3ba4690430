package secret

import (
	"fmt"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/xds"
)

func secretType() xds.Type {
	return xds.Type{
		Prototype:    (*tlsv3.Secret)(nil),
		Name:         func(msg proto.Message) string { return msg.(*tlsv3.Secret).GetName() },
		StreamMethod: "/envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets",
	}
}

// discover gives each secret a subscription of its own, so that a name that the server
// refuses harms no other.
func discover[T Value](st *Store, s compile.Scope, k kind[T], cfg *tlsv3.SdsSecretConfig) *Handle[T] {
	at := s.Field("sds_config")
	source := st.xds.Compile(at, cfg.GetSdsConfig())
	if source == nil {
		return &Handle[T]{name: cfg.GetName()}
	}
	id := identity{origin: discovered, kind: k.Field(), name: cfg.GetName(), detail: source.Key}
	e := acquire(st, s, k, id, func(e *entry[T]) bool {
		e.stats.Counter("init_fetch_timeout")
		e.stats.Counter("key_rotation_failed")
		e.ready.stall("no answer yet from " + source.String())
		sub, ok := source.Subscribe(at, xds.Watch{
			Type:     secretType(),
			Names:    []string{id.name},
			Consumer: &subscriber[T]{entry: e, source: source},
			Stats:    e.stats,
		})
		if ok {
			st.tasks.spawn(e.ctx, sub.Run)
		}
		return ok
	})
	e.await(s, source.FetchTimeout)
	return &e.handle
}

// subscriber feeds an entry from SDS.
type subscriber[T Value] struct {
	*entry[T]
	source *xds.Source
}

func (e *subscriber[T]) Apply(version string, resources []xds.Resource) error {
	d := &definition{secret: resources[0].Message.(*tlsv3.Secret), version: version}
	e.mu.Lock()
	defer e.mu.Unlock()
	// Whatever becomes of this update, the server has moved on from the one before.
	e.candidate.retire()
	e.candidate = nil
	if e.current != nil && e.failure == nil && proto.Equal(e.current.secret, d.secret) {
		// Its files are followed already, and reading them now could catch a write half done.
		e.current.version = version
		return nil
	}
	if err := e.check(d.secret); err != nil {
		return err
	}
	a := e.try(d.secret, new(filewatch.Snapshot))
	if a.failed() {
		// The files may just be late, and the server will not say when they are there.
		// But nothing would time a rejected update's life.
		if resources[0].TTL == nil {
			e.candidate = d
			e.follow(d, a)
		}
		return e.explain(a)
	}
	e.adoptAtRunTime(d, a)
	e.follow(d, a)
	return nil
}

// check holds a pushed secret to the same tables as configuration.
func (e *subscriber[T]) check(secret *tlsv3.Secret) error {
	checker, err := e.store.checker()
	if err != nil {
		return err
	}
	report := compile.NewResource(e.env, "")
	checker.Check(report.Scope(), secret)
	msg := secret.ProtoReflect()
	// A secret with no member at all can only be an emptied token.
	if member := msg.WhichOneof(msg.Descriptor().Oneofs().ByName("type")); member != nil && string(member.Name()) != e.kind.Field() {
		report.Scope().Field(string(member.Name())).Failf("check the name, or send a "+e.kind.Field(), "it is used as a %s", e.kind.Noun())
	} else if member == nil && e.kind.Field() != (tokenKind{}).Field() {
		report.Scope().Field(e.kind.Field()).Fail("it is not set", "send a "+e.kind.Field())
	}
	return e.refusal(report)
}

func (e *subscriber[T]) Rejected(version string, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.recordFailure(version, err)
	e.ready.giveUp(fmt.Sprintf("the update from %s was rejected: %v", e.source, err))
}

// Expired ends a token. A certificate or a CA bundle carries its own dates, and stays as in Envoy.
func (e *subscriber[T]) Expired(string) {
	if e.kind.Field() != (tokenKind{}).Field() {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.current.retire()
	e.candidate.retire()
	e.current, e.candidate = nil, nil
	e.drop("its time to live ended")
}

func (e *subscriber[T]) Stalled(err error) { e.ready.stall(fmt.Sprintf("%s: %v", e.source, err)) }

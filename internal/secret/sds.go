package secret

import (
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/xds"
)

// discover gives each secret a subscription of its own, so that, but for the aggregated
// stream, a name that the server refuses harms no other.
func discover[T Value](st *Store, s compile.Scope, k kind[T], cfg *tlsv3.SdsSecretConfig) *Handle[T] {
	at := s.Field("sds_config")
	source := st.xds.Compile(at, cfg.GetSdsConfig())
	if source == nil {
		return &Handle[T]{name: cfg.GetName()}
	}
	id := identify(discovered, k, cfg.GetName())
	id.detail = source.Key
	e := acquire(st, s, k, id, func(e *entry[T]) bool { return e.subscribe(at, cfg.GetSdsConfig()) })
	s.OnStart(e.start)
	e.await(s, source.FetchTimeout)
	return &e.handle
}

// subscribe reports at s, the position of cfg, why it cannot.
func (e *entry[T]) subscribe(s compile.Scope, cfg *corev3.ConfigSource) bool {
	// The source is compiled again, as it must outlive the user that came first.
	source := e.store.xds.Compile(e.own.Scope(), cfg)
	if source != nil {
		// Each user waits for a time of its own.
		source.FetchTimeout = 0
		e.stats.Counter("key_rotation_failed")
		e.ready.stall("no answer yet from " + source.String())
		source.Subscribe(e.own.Scope(), xds.Watch{
			Type:     xds.SecretType(),
			Names:    []string{e.handle.name},
			Consumer: &subscriber[T]{entry: e, source: source},
			Stats:    e.stats,
		})
	}
	for _, problem := range e.own.Problems() {
		below(s, problem.Path).Fail(problem.Cause, problem.Fix)
	}
	return source != nil && len(e.own.Problems()) == 0
}

// subscriber feeds an entry from SDS.
type subscriber[T Value] struct {
	*entry[T]
	source *xds.Source
}

func (e *subscriber[T]) Apply(update xds.Update) error {
	switch {
	case len(update.Changed) > 0:
		return e.replace(update.Changed[0])
	case update.Expired:
		e.remove("its time to live ended")
	default:
		e.markAbsent()
	}
	return nil
}

// markAbsent follows the server's word that there is no such secret, which istiod also gives for a forbidden one.
func (e *subscriber[T]) markAbsent() {
	held := e.ready.isHeld()
	if held || e.kind.Field() == (tokenKind{}).Field() {
		e.remove("the server removed it")
	}
	e.markOverdue()
	e.ready.giveUp(fmt.Sprintf("%s says that it does not exist", e.source))
	if !held {
		state, _ := e.ready.state()
		e.log.Warn("secret is missing; what needs it is refused until it comes", "state", state)
	}
}

func (e *subscriber[T]) replace(resource xds.Resource) error {
	version := resource.Version
	d := &definition{secret: resource.Message.(*tlsv3.Secret), version: version}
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
		if resource.TTL == nil {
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
	// The server does send it, so why it might not is beside the point.
	e.ready.markOverdue(nil)
	e.ready.giveUp(fmt.Sprintf("the update from %s was rejected: %v", e.source, err))
}

// remove ends a token or a key. A certificate or a CA bundle carries its own dates, and stays as in Envoy.
func (e *subscriber[T]) remove(why string) {
	if e.kind.Field() != (tokenKind{}).Field() {
		e.log.Warn("secret is gone from its source; the last value, if any, stays in use", "reason", why)
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.current.retire()
	e.candidate.retire()
	e.current, e.candidate = nil, nil
	e.drop(why)
}

func (e *subscriber[T]) Stalled(err error) { e.ready.stall(fmt.Sprintf("%s: %v", e.source, err)) }

package secret

import (
	"cmp"
	"maps"
	"slices"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// status is what may be shown of an entry.
type status struct {
	// secret has its name alone while there is no definition.
	secret  *tlsv3.Secret
	version string
	updated time.Time
	failure *failure
}

func (e *entry[T]) status() status {
	e.mu.Lock()
	defer e.mu.Unlock()
	state := status{secret: &tlsv3.Secret{Name: e.handle.name}, updated: e.updated, failure: e.failure}
	if e.current != nil {
		state.secret, state.version = withoutValues(e.current.secret), e.current.version
	}
	return state
}

// Dump lists the static secrets and those from SDS, by name and without their values.
func (st *Store) Dump() *adminv3.SecretsConfigDump {
	st.mu.Lock()
	defer st.mu.Unlock()
	dump := new(adminv3.SecretsConfigDump)
	for _, id := range slices.SortedFunc(maps.Keys(st.entries), compareIdentities) {
		if id.origin != static && id.origin != discovered {
			continue
		}
		// A secret that is read both ways is listed once. A token's rules are the stricter, so its state tells more.
		if id.asKey && st.entries[identity{origin: id.origin, kind: id.kind, name: id.name, detail: id.detail}] != nil {
			continue
		}
		state := st.entries[id].entry.status()
		switch {
		case id.origin == static:
			dump.StaticSecrets = append(dump.StaticSecrets, &adminv3.SecretsConfigDump_StaticSecret{
				Name: id.name, LastUpdated: timestamppb.New(state.updated), Secret: compile.Pack(state.secret),
			})
		case state.updated.IsZero():
			dump.DynamicWarmingSecrets = append(dump.DynamicWarmingSecrets, state.dynamic(id.name))
		default:
			dump.DynamicActiveSecrets = append(dump.DynamicActiveSecrets, state.dynamic(id.name))
		}
	}
	return dump
}

func compareIdentities(a, b identity) int {
	order := cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.kind, b.kind), cmp.Compare(a.detail, b.detail))
	switch {
	case order != 0 || a.asKey == b.asKey:
		return order
	case a.asKey:
		return 1
	}
	return -1
}

func (s status) dynamic(name string) *adminv3.SecretsConfigDump_DynamicSecret {
	secret := &adminv3.SecretsConfigDump_DynamicSecret{
		Name: name, VersionInfo: "uninitialized", Secret: compile.Pack(s.secret), ClientStatus: adminv3.ClientResourceStatus_REQUESTED,
	}
	if !s.updated.IsZero() {
		secret.VersionInfo, secret.LastUpdated = s.version, timestamppb.New(s.updated)
		secret.ClientStatus = adminv3.ClientResourceStatus_ACKED
		if s.secret.GetType() == nil {
			secret.ClientStatus = adminv3.ClientResourceStatus_DOES_NOT_EXIST
		}
	}
	if s.failure != nil {
		secret.ClientStatus = adminv3.ClientResourceStatus_NACKED
		secret.ErrorState = &adminv3.UpdateFailureState{
			VersionInfo: s.failure.version, Details: s.failure.details, LastUpdateAttempt: timestamppb.New(s.failure.at),
		}
	}
	return secret
}

// withoutValues returns a copy of secret with its settings and file names, and none of its data.
func withoutValues(secret *tlsv3.Secret) *tlsv3.Secret {
	secret = proto.CloneOf(secret)
	removeValues(secret.ProtoReflect())
	return secret
}

func removeValues(msg protoreflect.Message) {
	msg.SetUnknown(nil)
	switch typed := msg.Interface().(type) {
	case *corev3.DataSource:
		switch typed.GetSpecifier().(type) {
		case *corev3.DataSource_InlineBytes:
			typed.Specifier = &corev3.DataSource_InlineBytes{InlineBytes: []byte(message.Redacted)}
		case *corev3.DataSource_InlineString:
			typed.Specifier = &corev3.DataSource_InlineString{InlineString: message.Redacted}
		}
	case *tlsv3.GenericSecret:
		for _, part := range typed.GetSecrets() {
			removeValues(part.ProtoReflect())
		}
		if whole := typed.GetSecret(); whole != nil {
			removeValues(whole.ProtoReflect())
		}
		return
	case *anypb.Any:
		typed.Value = nil
	}
	for field, value := range msg.Range {
		switch {
		case field.Message() == nil:
		case field.IsMap():
			msg.Clear(field)
		case field.IsList():
			for i := range value.List().Len() {
				removeValues(value.List().Get(i).Message())
			}
		default:
			removeValues(value.Message())
		}
	}
}

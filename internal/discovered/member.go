package discovered

import (
	"bytes"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/xds"
)

// member is a resource that was admitted.
type member[Value any] struct {
	// packed is kept for dumps and comparisons. It is several times smaller than the message.
	packed   *anypb.Any
	resource *compile.Resource
	value    Value
}

func pack(msg proto.Message) *anypb.Any {
	packed := &anypb.Any{}
	// Marshalling fails only on invalid UTF-8, which decoding has refused.
	_ = anypb.MarshalFrom(packed, msg, proto.MarshalOptions{Deterministic: true})
	return packed
}

// unpack undoes pack, and so cannot fail.
func unpack[Message proto.Message](packed *anypb.Any, into Message) Message {
	_ = packed.UnmarshalTo(into)
	return into
}

// is reports whether m, which may be nil, was made from the same message.
func (m *member[Value]) is(packed *anypb.Any) bool {
	return m != nil && bytes.Equal(m.packed.GetValue(), packed.GetValue())
}

func (m *member[Value]) release() {
	if m != nil {
		m.resource.Release()
	}
}

// members are the resources of a wildcard subscription, by name. The map is replaced
// rather than changed, so that a dump can keep it.
type members[Value any] map[string]*member[Value]

// admitter checks, compiles and starts one resource.
type admitter[Value any] func(name string, msg proto.Message) (Value, *compile.Resource, error)

// apply returns the members after an update, which it has passed to serve if they changed.
//
// A resource that admit refuses keeps its last version. If serve refuses the whole, since
// two members claim one thing, they all do. Removals apply whatever else is refused.
func (held members[Value]) apply(update xds.Update, admit admitter[Value], serve func(members[Value]) error) (next members[Value], changed bool, err error) {
	kept := make(members[Value], len(held))
	maps.Copy(kept, held)
	for _, name := range update.Removed {
		delete(kept, name)
	}
	fresh, err := kept.admitChanged(update.Changed, admit)
	if len(fresh) > 0 {
		next = maps.Clone(kept)
		maps.Copy(next, fresh)
		conflict := serve(next)
		if conflict == nil {
			held.releaseAllBut(next)
			return next, true, err
		}
		fresh.releaseAllBut(nil)
		err = errors.Join(err, conflict)
	}
	if len(kept) == len(held) {
		return held, false, err
	}
	err = errors.Join(err, serve(kept))
	held.releaseAllBut(kept)
	return kept, true, err
}

func (held members[Value]) admitChanged(resources []xds.Resource, admit admitter[Value]) (members[Value], error) {
	fresh := make(members[Value])
	var errs []error
	for _, r := range resources {
		packed := pack(r.Message)
		if held[r.Name].is(packed) {
			continue
		}
		value, resource, err := admit(r.Name, r.Message)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		fresh[r.Name].release()
		fresh[r.Name] = &member[Value]{packed, resource, value}
	}
	return fresh, errors.Join(errs...)
}

func (held members[Value]) releaseAllBut(kept members[Value]) {
	for name, m := range held {
		if kept[name] != m {
			m.release()
		}
	}
}

// sorted returns the values and their messages in the order of their names.
func (held members[Value]) sorted() (values []Value, packed []*anypb.Any) {
	for _, name := range slices.Sorted(maps.Keys(held)) {
		values, packed = append(values, held[name].value), append(packed, held[name].packed)
	}
	return values, packed
}

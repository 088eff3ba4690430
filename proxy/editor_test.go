package proxy_test

import (
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/anypb"
)

// catalogue is what the compatibility page says is honoured. Edits keep to it, since all else is
// refused before a compiler sees it.
type catalogue struct {
	honoured map[protoreflect.FullName][]protoreflect.FieldDescriptor
	// packable are the types that an Any may be given.
	packable []protoreflect.MessageType
}

func readCatalogue(t testing.TB) *catalogue {
	page, err := os.ReadFile("../docs/compatibility.md")
	if err != nil {
		t.Fatal(err)
	}
	c, pkg := &catalogue{honoured: make(map[protoreflect.FullName][]protoreflect.FieldDescriptor)}, ""
	quoted := regexp.MustCompile("`(\\w+)`")
	for line := range strings.Lines(string(page)) {
		if name, ok := strings.CutPrefix(line, "### "); ok {
			pkg = strings.TrimSpace(name)
		}
		cells := strings.Split(line, "|")
		if len(cells) < 4 {
			continue
		}
		name := protoreflect.FullName(pkg + "." + strings.TrimSpace(cells[1]))
		messageType, err := protoregistry.GlobalTypes.FindMessageByName(name)
		if err != nil {
			continue
		}
		for _, match := range quoted.FindAllStringSubmatch(cells[2], -1) {
			if field := messageType.Descriptor().Fields().ByName(protoreflect.Name(match[1])); field != nil {
				c.honoured[name] = append(c.honoured[name], field)
			}
		}
		if string(name.Parent()) == pkg && !strings.HasPrefix(pkg, "envoy.config.") {
			c.packable = append(c.packable, messageType)
		}
	}
	if len(c.packable) == 0 {
		t.Fatal("the compatibility page lists no extension")
	}
	return c
}

// kinOf narrows the types for an Any in holder to those whose packages suit it.
func (c *catalogue) kinOf(holder protoreflect.MessageDescriptor) []protoreflect.MessageType {
	hint := map[protoreflect.Name]string{
		"HttpFilter": ".http.", "TypedPerFilterConfigEntry": ".http.", "Filter": ".network.", "ListenerFilter": ".listener.",
		"AccessLog": ".access_loggers.", "TransportSocket": ".transport_sockets.", "CustomClusterType": ".clusters.",
	}[holder.Name()]
	return slices.DeleteFunc(slices.Clone(c.packable), func(m protoreflect.MessageType) bool {
		return !strings.Contains(string(m.Descriptor().FullName()), hint)
	})
}

// editor changes a message in the ways that the bytes of its tape choose.
type editor struct {
	*catalogue
	tape []byte
	// word is the one free text. The others are names that the message already has, or commonTexts.
	word  string
	names []string
}

var commonTexts = []string{
	"", "a", "x-a", ":path", "*", "*.a.test", "a.test:443", "127.0.0.1", "::1", "10.0.0.0/8", "/", "/a/{b}/**", "(a|b)*", "(", "\\1",
	"https://a.test/a", "spiffe://a.test/a", "%REQ(a)%", "%", "request.path == 'a'", "a\r\nb", "\x00", " ", `{"keys":[]}`, "GET /a/*",
}

// choose returns a number below n, and 0 once the tape has run out.
func (e *editor) choose(n int) (choice int) {
	for span := 1; span < n && len(e.tape) > 0; span <<= 8 {
		choice, e.tape = choice<<8|int(e.tape[0]), e.tape[1:]
	}
	return choice % n
}

func pick[T any](e *editor, from ...T) T { return from[e.choose(len(from))] }

func (e *editor) run(root protoreflect.Message) {
	const mostEdits = 30
	for i := 0; i < mostEdits && len(e.tape) > 0; i++ {
		var all []protoreflect.Message
		e.names = nil
		repack := e.gather(root, &all)
		// Most compilers are those of extensions, and few fields lead to one.
		places := e.placesIn(all, e.choose(2) == 1)
		if len(places) == 0 {
			continue
		}
		if at := pick(e, places...); e.choose(8) == 7 {
			at.msg.Clear(at.field)
		} else {
			e.fill(at.msg, at.field, 4)
		}
		for _, pack := range repack {
			pack()
		}
	}
}

type place struct {
	msg   protoreflect.Message
	field protoreflect.FieldDescriptor
}

func (e *editor) placesIn(messages []protoreflect.Message, onlyExtensions bool) (places []place) {
	for _, msg := range messages {
		for _, field := range e.fieldsOf(msg.Descriptor()) {
			isExtension := field.Name() == "typed_per_filter_config" || field.Message() != nil && field.Message().Fields().ByName("typed_config") != nil
			if isExtension || !onlyExtensions {
				places = append(places, place{msg, field})
			}
		}
	}
	return places
}

// gather lists msg and all within it, and returns what packs each Any again, innermost first.
func (e *editor) gather(msg protoreflect.Message, all *[]protoreflect.Message) (repack []func()) {
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		inner, err := packed.UnmarshalNew()
		if err != nil {
			return nil
		}
		return append(e.gather(inner.ProtoReflect(), all), func() { packed.Value, _ = proto.Marshal(inner) })
	}
	*all = append(*all, msg)
	for _, field := range e.fieldsOf(msg.Descriptor()) {
		switch {
		case !msg.Has(field):
		case field.Name() == "name" && field.Kind() == protoreflect.StringKind && !field.IsList():
			e.names = append(e.names, msg.Get(field).String())
		case field.IsMap() && field.MapKey().Kind() == protoreflect.StringKind:
			// In order, so that the same tape always makes the same edits.
			entries, first := msg.Get(field).Map(), len(e.names)
			for key := range entries.Range {
				e.names = append(e.names, key.String())
			}
			slices.Sort(e.names[first:])
			for _, key := range e.names[first:] {
				if field.MapValue().Message() != nil {
					repack = append(repack, e.gather(entries.Get(protoreflect.ValueOfString(key).MapKey()).Message(), all)...)
				}
			}
		case !field.IsMap():
			for _, child := range children(msg, field) {
				repack = append(repack, e.gather(child, all)...)
			}
		}
	}
	return repack
}

func (e *editor) fieldsOf(message protoreflect.MessageDescriptor) (fields []protoreflect.FieldDescriptor) {
	if honoured, listed := e.honoured[message.FullName()]; listed {
		return honoured
	}
	for i := range message.Fields().Len() {
		fields = append(fields, message.Fields().Get(i))
	}
	return fields
}

func (e *editor) fill(msg protoreflect.Message, field protoreflect.FieldDescriptor, depth int) {
	switch {
	case field.IsList():
		list := msg.Mutable(field).List()
		list.Append(e.value(field, list.NewElement(), depth))
		// A filter after the last would be refused for its place alone.
		if last := list.Len() - 1; e.choose(4) > 0 {
			first := list.Get(0)
			list.Set(0, list.Get(last))
			list.Set(last, first)
		}
	case field.IsMap():
		entries := msg.Mutable(field).Map()
		entries.Set(e.value(field.MapKey(), protoreflect.Value{}, 0).MapKey(), e.value(field.MapValue(), entries.NewValue(), depth))
	default:
		msg.Set(field, e.value(field, msg.NewField(field), depth))
	}
}

// value fills in blank if it is a message.
func (e *editor) value(field protoreflect.FieldDescriptor, blank protoreflect.Value, depth int) protoreflect.Value {
	number := func() int64 {
		return pick[int64](e, 1, 0, 2, 100, 200, 1024, 65535, 65536, math.MaxInt32, math.MaxUint32, math.MaxInt64, -1)
	}
	text := func() string {
		return pick(e, slices.Concat([]string{e.word, e.word, e.word}, commonTexts, e.names)...)
	}
	switch field.Kind() {
	case protoreflect.MessageKind, protoreflect.GroupKind:
		if packed, ok := blank.Message().Interface().(*anypb.Any); ok {
			inner := pick(e, e.kinOf(field.ContainingMessage())...).New()
			e.populate(inner, depth+1)
			_ = packed.MarshalFrom(inner.Interface())
		} else {
			e.populate(blank.Message(), depth)
		}
		return blank
	case protoreflect.StringKind:
		return protoreflect.ValueOf(text())
	case protoreflect.BytesKind:
		return protoreflect.ValueOf([]byte(text()))
	case protoreflect.BoolKind:
		return protoreflect.ValueOf(pick(e, true, false))
	case protoreflect.EnumKind:
		return protoreflect.ValueOf(field.Enum().Values().Get(e.choose(field.Enum().Values().Len())).Number())
	case protoreflect.FloatKind:
		return protoreflect.ValueOf(float32(number()))
	case protoreflect.DoubleKind:
		return protoreflect.ValueOf(pick(e, 0.5, 0, 100, -1, 1e300, math.Inf(1), math.NaN()))
	case protoreflect.Uint32Kind, protoreflect.Fixed32Kind:
		return protoreflect.ValueOf(uint32(number()))
	case protoreflect.Uint64Kind, protoreflect.Fixed64Kind:
		return protoreflect.ValueOf(uint64(number()))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind, protoreflect.Sfixed32Kind:
		return protoreflect.ValueOf(int32(number()))
	}
	return protoreflect.ValueOf(number())
}

func (e *editor) populate(msg protoreflect.Message, depth int) {
	fields := e.fieldsOf(msg.Descriptor())
	for _, field := range fields {
		// An extension's entry is nothing without these two.
		if essential := field.Name() == "name" || field.Name() == "typed_config"; depth > 0 && (essential || e.choose(max(2, len(fields)/3)) == 1) {
			e.fill(msg, field, depth-1)
		}
	}
}

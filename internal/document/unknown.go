package document

import (
	"cmp"
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/support/spelling"
)

func (d *Document) judgeUnknownField(parent compile.Path, index int, e entry, msg protoreflect.Message) {
	message := msg.Descriptor()
	name, fix := e.key, fmt.Sprintf("remove it, or check its indentation: it is read as a field of %s", message.Name())
	nearest, isTypo := spelling.Nearest(e.key, fieldNames(message))
	switch homes := fieldsHolding(message, e.key); {
	case e.key == "config" && message.Fields().ByName("typed_config") != nil:
		fix = `write typed_config, with an "@type" beside its fields`
	case isTypo:
		fix = "did you mean " + nearest + "?"
	case len(homes) == 1:
		fix = "check its indentation: it may belong under " + homes[0]
	}
	// A slip such as {inline_string:hunter2} or {hunter2} turns a value into a key.
	if !looksLikeFieldName(e.key) || isNull(e.value) && !isTypo {
		name = fmt.Sprintf("(key %d)", index+1)
		if strings.ContainsAny(e.key, ":=") {
			fix = `write "name: value", with a space after the colon`
		}
	}
	at := parent.Field(name)
	d.mark(at, e.line)
	// The envelope of a response is in no resource, so the checker would never see the field.
	if d.fromServer && !d.guarded && parent != "" {
		support.AddUnknownField(msg, name)
		return
	}
	d.reportUnknown(at, "unknown field", fix)
}

func (d *Document) reportUnknown(path compile.Path, cause, fix string) {
	switch {
	case !d.allowUnknown && !d.fromServer:
		d.fail(path, cause, fix)
	case d.guarded:
		d.fail(path, cause+", and here that could change who is trusted", fix)
	default:
		d.warnings = append(d.warnings, fmt.Sprintf("%s: %s: %s, ignored; %s", d.Place(path), cmp.Or(path, "top level"), cause, fix))
	}
}

// guard notes that decoding is inside msg until leave is called.
func (d *Document) guard(msg protoreflect.Message) (leave func()) {
	outside := d.guarded
	d.guarded = outside || support.GuardsAccess(msg.Descriptor().FullName())
	return func() { d.guarded = outside }
}

// fieldsHolding names the fields of message whose own type has a field called name.
func fieldsHolding(message protoreflect.MessageDescriptor, name string) (holders []string) {
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		inner := field.Message()
		if inner != nil && !field.IsMap() && !hasOwnForm(inner) && inner.Fields().ByName(protoreflect.Name(name)) != nil {
			holders = append(holders, string(field.Name()))
		}
	}
	return holders
}

func looksLikeFieldName(key string) bool {
	const longest = 80
	return len(key) <= longest && protoreflect.Name(strings.ReplaceAll(strings.TrimPrefix(key, "@"), "-", "_")).IsValid()
}

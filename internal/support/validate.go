package support

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support/spelling"
)

// violation is the error that protoc-gen-validate generates for each message type.
type violation interface {
	error
	// Field is the Go name of a field or oneof, and perhaps "[index]" or "[key]".
	Field() string
	// Reason states the rule, and never the value.
	Reason() string
	Cause() error
}

// validate applies the rules of the .proto files to msg and to all below it, short of an Any.
func (w *walk) validate(msg protoreflect.Message) {
	if validator, ok := msg.Interface().(interface{ ValidateAll() error }); ok {
		if err := validator.ValidateAll(); err != nil {
			w.reportViolations(w.here(), msg.Descriptor(), err)
		}
	}
}

func (w *walk) reportViolations(s compile.Scope, message protoreflect.MessageDescriptor, err error) {
	if err == nil || w.failed[s.Path()] {
		return
	}
	var emptyOneofs []protoreflect.OneofDescriptor
	for _, v := range violations(err) {
		goName, subscript, hasSubscript := strings.Cut(v.Field(), "[")
		field, ok := byGoName[protoreflect.FieldDescriptor](message.Fields(), goName)
		if ok {
			w.reportViolation(s, field, strings.TrimSuffix(subscript, "]"), hasSubscript, v)
		} else if oneof, ok := byGoName[protoreflect.OneofDescriptor](message.Oneofs(), goName); ok {
			emptyOneofs = append(emptyOneofs, oneof)
		} else {
			cause, fix := explain(v.Reason())
			w.fail(s, goName+": "+cause, fix)
		}
	}
	// These come last, as a problem with a whole message hides later ones within it.
	for _, oneof := range emptyOneofs {
		w.fail(s, "a required field is missing", "set "+spelling.Alternatives(w.members(oneof)))
	}
}

func (w *walk) reportViolation(s compile.Scope, field protoreflect.FieldDescriptor, subscript string, hasSubscript bool, v violation) {
	s = s.Field(string(field.Name()))
	if w.failed[s.Path()] {
		return
	}
	if hasSubscript && field.IsMap() {
		s, field = s.Key(subscript), field.MapValue()
	} else if index, err := strconv.Atoi(subscript); err == nil {
		s = s.Index(index)
	}
	if v.Reason() == "embedded message failed validation" {
		w.reportViolations(s, field.Message(), v.Cause())
		return
	}
	cause, fix := explain(v.Reason())
	w.fail(s, cause, fix)
}

// members names the fields of a oneof that are worth suggesting.
func (w *walk) members(oneof protoreflect.OneofDescriptor) []string {
	table, _ := w.table(oneof.Parent().FullName())
	names := table.honouredMembers(oneof)
	if len(names) == 0 {
		for i := range oneof.Fields().Len() {
			names = append(names, string(oneof.Fields().Get(i).Name()))
		}
	}
	return names
}

// violations lists what ValidateAll found in one message. The generated code visits maps
// in random order, so it is sorted.
func violations(err error) (list []violation) {
	errs := []error{err}
	var multiple interface{ AllErrors() []error }
	if errors.As(err, &multiple) {
		errs = multiple.AllErrors()
	}
	for _, err := range errs {
		if v, ok := errors.AsType[violation](err); ok {
			list = append(list, v)
		}
	}
	slices.SortStableFunc(list, func(a, b violation) int { return cmp.Compare(a.Field(), b.Field()) })
	return list
}

type descriptors[D protoreflect.Descriptor] interface {
	Len() int
	Get(int) D
}

func byGoName[D protoreflect.Descriptor](list descriptors[D], goName string) (found D, ok bool) {
	letters := strings.ReplaceAll(goName, "_", "")
	for i := range list.Len() {
		if strings.EqualFold(strings.ReplaceAll(string(list.Get(i).Name()), "_", ""), letters) {
			return list.Get(i), true
		}
	}
	return found, false
}

package support

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
)

// UnknownFieldPolicy says what becomes of a field that is newer than our protos. Inside a
// TLS, RBAC or authentication message, such a field is refused under every policy.
type UnknownFieldPolicy uint8

const (
	// WarnUnknown is the default.
	WarnUnknown UnknownFieldPolicy = iota
	// RejectUnknown is --reject-unknown-dynamic-fields.
	RejectUnknown
	// IgnoreUnknown is --ignore-unknown-dynamic-fields.
	IgnoreUnknown
)

// nameCarrier is the number of an unknown field that stands for one known only by its name.
const nameCarrier = protowire.MaxValidNumber

// AddUnknownField records in msg that its JSON had a field of this name, so that the
// checker judges it like one from the wire.
func AddUnknownField(msg protoreflect.Message, name string) {
	raw := protowire.AppendTag(msg.GetUnknown(), nameCarrier, protowire.BytesType)
	msg.SetUnknown(protowire.AppendString(raw, name))
}

// DescribeUnknownFields words the unknown fields of a message, and never their values.
func DescribeUnknownFields(raw protoreflect.RawFields) string {
	const mostShown = 10
	var numbers, names, lists []string
	for len(raw) > 0 && len(numbers)+len(names) < mostShown {
		number, kind, size := protowire.ConsumeField(raw)
		if size < 0 {
			break
		}
		if number == nameCarrier && kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(raw)
			name, _ := protowire.ConsumeString(raw[tagSize:])
			names = append(names, fmt.Sprintf("%.80q", name))
		} else {
			numbers = slices.Compact(append(numbers, strconv.Itoa(int(number))))
		}
		raw = raw[size:]
	}
	if len(numbers) > 0 {
		lists = append(lists, ", numbered "+strings.Join(numbers, ", "))
	}
	if len(names) > 0 {
		lists = append(lists, ", named "+strings.Join(names, ", "))
	}
	return "there are unknown fields" + strings.Join(lists, "")
}

func (w *walk) checkUnknownFields(p position, msg protoreflect.Message) {
	raw := msg.GetUnknown()
	switch {
	case len(raw) == 0:
	case p.guarded:
		w.failHere(DescribeUnknownFields(raw)+", and here they could change who is trusted", "have the sender leave them out, or upgrade Sendling")
	case w.UnknownFields == RejectUnknown:
		w.failHere(DescribeUnknownFields(raw), "have the sender leave them out, or start without --reject-unknown-dynamic-fields")
	case w.UnknownFields == WarnUnknown:
		w.note(msg.Descriptor(), DescribeUnknownFields(raw)+", which are ignored", compile.Scope.Warn)
	}
}

// GuardsAccess reports whether the type belongs to TLS, RBAC or authentication. It goes
// by the package's name, so that a new extension is covered without being listed.
func GuardsAccess(name protoreflect.FullName) bool {
	for part := range strings.SplitSeq(string(name.Parent()), ".") {
		if part == "tls" || part == "rbac" || strings.Contains(part, "auth") || strings.Contains(part, "credential") {
			return true
		}
	}
	return false
}

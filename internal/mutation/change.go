package mutation

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

// Action is what a [Change] does.
type Action uint8

const (
	// Set replaces every value.
	Set Action = iota
	// Add adds another line.
	Add
	// Extend joins the value to a header that is there, with a comma, and otherwise does nothing.
	Extend
	// SetIfAbsent leaves a header that is there.
	SetIfAbsent
	// SetIfPresent adds no header.
	SetIfPresent
	// Remove has no value.
	Remove
)

// Change is one change to a head. Its name and value are a server's, and unchecked.
type Change struct {
	Action      Action
	Name, Value string
}

// FromOption returns the change that a server's option asks for. ifAppend is the meaning of
// append: true, and byDefault that of an option with neither append nor append_action.
func FromOption(option *corev3.HeaderValueOption, ifAppend, byDefault Action) Change {
	header := option.GetHeader()
	change := Change{Set, header.GetKey(), cmp.Or(string(header.GetRawValue()), header.GetValue())}
	if legacy := option.GetAppend(); legacy != nil {
		if legacy.GetValue() {
			change.Action = ifAppend
		}
		return change
	}
	switch option.GetAppendAction() {
	case corev3.HeaderValueOption_ADD_IF_ABSENT:
		change.Action = SetIfAbsent
	case corev3.HeaderValueOption_OVERWRITE_IF_EXISTS:
		change.Action = SetIfPresent
	case corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD:
	default:
		change.Action = byDefault
	}
	return change
}

// One answer of a server may hold as many changes as Envoy's default limits let a head have fields and bytes.
const (
	maxChanges = 100
	maxBytes   = 60 << 10
)

// CheckSize fails if there are more changes, or larger ones, than one answer may hold.
func CheckSize(changes []Change) error {
	removals, size := 0, 0
	for _, c := range changes {
		if c.Action == Remove {
			removals++
		} else {
			size += len(c.Name) + len(c.Value)
		}
	}
	if removals > maxChanges || len(changes)-removals > maxChanges || size > maxBytes {
		return errors.New("header mutation exceeds the limits")
	}
	return nil
}

// CheckSyntax fails if a change holds what no header can.
func CheckSyntax(changes []Change) error {
	for _, c := range changes {
		if !httpguts.ValidHeaderFieldName(strings.TrimPrefix(c.Name, ":")) || !httpguts.ValidHeaderFieldValue(c.Value) {
			// Neither is quoted, since the text goes to logs.
			return errors.New("invalid character in header mutation")
		}
	}
	return nil
}

// Apply makes the changes in order, and counts those that it refused. It stops with an
// error at one that is malformed, or that the rules both forbid and take for an error.
func (r *Rules) Apply(head Head, changes []Change) (refused int, err error) {
	if err := CheckSyntax(changes); err != nil {
		return 1, err
	}
	for _, c := range changes {
		c.Name, c.Value = matcher.LowerASCII(c.Name), headeredit.TrimSpace(c.Value)
		if (r.permits(c.Name) || head.MayChangeMethod && c.Name == ":method") && head.apply(c) {
			continue
		}
		if refused++; r.disallowIsError {
			return refused, fmt.Errorf("invalid attempt to modify %s", c.Name)
		}
	}
	return refused, nil
}

func applyToHeader(header *message.Header, c Change) {
	switch present := header.Has(c.Name); {
	case c.Action == Remove:
		header.Del(c.Name)
	case c.Action == Add:
		header.Add(c.Name, c.Value)
	case c.Action == Extend && present:
		headeredit.AppendToLine(header, message.Field{Name: c.Name, Value: c.Value})
	case c.Action == Set, c.Action == SetIfAbsent && !present, c.Action == SetIfPresent && present:
		header.Set(c.Name, c.Value)
	}
}

package message

import (
	"iter"
	"slices"
	"strings"
)

// Redacted stands in for a secret wherever one would be shown.
const Redacted = "[redacted]"

// Secrecy says how carefully a field's value must be handled.
type Secrecy uint8

const (
	// Plain is an ordinary field.
	Plain Secrecy = iota
	// NeverIndexed is a field that its sender kept out of HPACK tables, as we then must.
	NeverIndexed
	// Credential is a secret that the proxy added. It is never logged or indexed, and
	// is dropped if the request turns towards another destination.
	Credential
)

// Field is one header line. Its name is in lower case.
type Field struct {
	Name, Value string
	Secrecy     Secrecy
	// Vouched marks what a filter copied from a token that it verified, so that another
	// filter does not take it for the client's own.
	Vouched bool
}

// Header is an ordered list of fields, without pseudo-headers or Host. Its methods take
// lower-case names and do not validate. The zero value is empty.
//
// Names and values are ordinary strings that may be kept. The list itself is reused
// once its message is finished.
type Header struct {
	fields []Field
	// Spelling is nil unless the message came through an HTTP/1 codec that preserves case.
	Spelling *Spelling
}

// Spelling is how a peer wrote a message's head in HTTP/1. It never changes.
type Spelling struct {
	// Names maps a name in lower case to the way that it was first written.
	Names map[string]string
	// ProperCase writes other names as "Content-Type".
	ProperCase bool
	// Reason, if not empty, is the phrase that goes with Status.
	Status int
	Reason string
}

// Fields returns the fields in order. The slice is valid until the next change.
func (h *Header) Fields() []Field { return h.fields }

// Len returns the number of fields.
func (h *Header) Len() int { return len(h.fields) }

// Lookup returns the first value of name.
func (h *Header) Lookup(name string) (string, bool) {
	for i := range h.fields {
		if h.fields[i].Name == name {
			return h.fields[i].Value, true
		}
	}
	return "", false
}

// Get returns the first value of name, or "".
func (h *Header) Get(name string) string {
	value, _ := h.Lookup(name)
	return value
}

// Has reports whether name is present.
func (h *Header) Has(name string) bool {
	_, ok := h.Lookup(name)
	return ok
}

// Values yields every value of name.
func (h *Header) Values(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range h.fields {
			if h.fields[i].Name == name && !yield(h.fields[i].Value) {
				return
			}
		}
	}
}

// Joined returns the values of name as one, separated by commas.
func (h *Header) Joined(name string) (joined string, found bool) {
	for value := range h.Values(name) {
		if found {
			joined += "," + value
		} else {
			joined, found = value, true
		}
	}
	return joined, found
}

// Tokens yields the non-empty members of the comma-separated lists under name.
func (h *Header) Tokens(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for value := range h.Values(name) {
			for token := range strings.SplitSeq(value, ",") {
				if token = strings.Trim(token, " \t"); token != "" && !yield(token) {
					return
				}
			}
		}
	}
}

// HasToken reports whether the list under name holds token, in any case.
func (h *Header) HasToken(name, token string) bool {
	for member := range h.Tokens(name) {
		if strings.EqualFold(member, token) {
			return true
		}
	}
	return false
}

// IsCredential reports whether any value of name is a [Credential].
func (h *Header) IsCredential(name string) bool {
	return slices.ContainsFunc(h.fields, func(f Field) bool { return f.Secrecy == Credential && f.Name == name })
}

// Add appends a plain field.
func (h *Header) Add(name, value string) { h.AddField(Field{Name: name, Value: value}) }

// AddField appends f.
func (h *Header) AddField(f Field) { h.fields = append(h.fields, f) }

// AddFields appends a copy of fields.
func (h *Header) AddFields(fields []Field) { h.fields = append(h.fields, fields...) }

// Set replaces every value of name with one plain value.
func (h *Header) Set(name, value string) { h.SetField(Field{Name: name, Value: value}) }

// SetField replaces every field of f's name with f.
func (h *Header) SetField(f Field) {
	h.Del(f.Name)
	h.AddField(f)
}

// Del removes every value of name.
func (h *Header) Del(name string) {
	if h.Has(name) {
		h.DelFunc(func(f Field) bool { return f.Name == name })
	}
}

// DelFunc removes the fields for which drop is true.
func (h *Header) DelFunc(drop func(Field) bool) {
	// Inlined into another package, slices.DeleteFunc would move drop to the heap.
	kept := 0
	for i := range h.fields {
		if drop(h.fields[i]) {
			continue
		}
		if kept != i {
			h.fields[kept] = h.fields[i]
		}
		kept++
	}
	clear(h.fields[kept:])
	h.fields = h.fields[:kept]
}

// DropCredentials removes what the proxy injected.
func (h *Header) DropCredentials() {
	h.DelFunc(func(f Field) bool { return f.Secrecy == Credential })
}

// Clone returns an independent copy.
func (h *Header) Clone() Header {
	const roomForEdits = 4
	return Header{fields: append(make([]Field, 0, len(h.fields)+roomForEdits), h.fields...), Spelling: h.Spelling}
}

// Reset empties the header and keeps its storage.
func (h *Header) Reset() {
	clear(h.fields)
	h.fields, h.Spelling = h.fields[:0], nil
}

package format

import (
	"strconv"
	"time"
)

// reader evaluates one command.
type reader func(in Input) value

// value is what a command yields. The zero value is missing. Numbers and times are
// rendered straight into the output, so that they cost no allocation.
type value struct {
	kind    kind
	secrecy secrecy
	text    string
	// number holds a time as Unix nanoseconds.
	number int64
	layout *timeLayout
}

type kind uint8

const (
	missingKind kind = iota
	textKind
	numberKind
	timeKind
	// jsonKind is text that is valid JSON.
	jsonKind
	// bodyKind is text that is a reply's body already, and so is not escaped in another.
	bodyKind
)

// secrecy is zero for a value that needs no care.
type secrecy uint8

const (
	// mayHoldQuery is logged without the values of token parameters.
	mayHoldQuery secrecy = iota + 1
	// confidential is a client's own credential, which is not logged.
	confidential
	// injected is a credential of ours: not logged, and still a credential in another header.
	injected
	// environmental is logged where a format asks for it by name, but is a credential in a header.
	environmental
)

func text(s string) value { return value{kind: textKind, text: s} }

// nonEmpty treats an empty string as missing.
func nonEmpty(s string) value {
	if s == "" {
		return value{}
	}
	return text(s)
}

func number(n int64) value { return value{kind: numberKind, number: n} }

func instant(t time.Time, layout *timeLayout) value {
	return value{kind: timeKind, number: t.UnixNano(), layout: layout}
}

func constant(v value) reader { return func(Input) value { return v } }

func (v value) appendRaw(dst []byte) []byte {
	switch v.kind {
	case numberKind:
		return strconv.AppendInt(dst, v.number, 10)
	case timeKind:
		return v.layout.append(dst, time.Unix(0, v.number))
	}
	return append(dst, v.text...)
}

// cut keeps at most limit bytes. What is left of a number or of JSON is only text.
func (v value) cut(limit int) value {
	if limit == noLimit {
		return v
	}
	whole := v.text
	if v.kind == numberKind || v.kind == timeKind {
		whole = string(v.appendRaw(nil))
	}
	if len(whole) <= limit {
		return v
	}
	return text(whole[:limit])
}

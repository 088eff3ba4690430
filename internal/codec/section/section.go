// Package section holds what HTTP/2 and HTTP/3 have in common: the rules for a section of
// header or trailer fields, and how one maps to a message.
package section

import (
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// Fault is why a section is refused.
type Fault uint8

// The faults. A codec may number its own from NumFaults.
const (
	NoFault Fault = iota
	BadField
	BadPseudoHeader
	BadHost
	ConnectionField
	BadContentLength
	TooLarge
	TooMany
	NumFaults
)

// pseudoSet is a set of pseudo-headers.
type pseudoSet uint8

const (
	hasMethod pseudoSet = 1 << iota
	hasScheme
	hasAuthority
	hasPath
	hasProtocol
	hasStatus
)

// Rules are what a connection's options ask of each section.
type Rules struct {
	MaxCount, MaxBytes int
	// TrimValues forgives whitespace around a value. gRPC servers send status messages
	// that end in a space.
	TrimValues bool
	// ASCIIValues refuses bytes above 0x7f.
	ASCIIValues bool
}

// Section checks and gathers the fields of one request, response or trailer after another.
type Section struct {
	Rules
	fields []message.Field
	crumbs []string
	state
}

// state is what starts afresh with each section.
type state struct {
	// fault is the first one.
	fault   Fault
	size    int
	present pseudoSet

	method, scheme, authority, path, protocol, status string

	host               string
	hasHost, hasFields bool
	contentLength      int64
	// cookie is where in fields the crumbs are joined.
	cookie int
}

// Begin starts a section, which [Section.End] completes.
func (s *Section) Begin() {
	clear(s.fields)
	clear(s.crumbs)
	s.fields, s.crumbs = s.fields[:0], s.crumbs[:0]
	s.state = state{contentLength: message.UnknownLength}
}

// Add takes the next field. If it reports false, the section is refused and must be given no more.
func (s *Section) Add(name, value string, neverIndexed bool) bool {
	if s.TrimValues && value != "" && (value[0] <= ' ' || value[len(value)-1] <= ' ') {
		value = strings.Trim(value, " \t")
	}
	switch s.size += len(name) + len(value); {
	case s.size > s.MaxBytes:
		s.fault = TooLarge
	case !isFieldValue(value), s.ASCIIValues && !isASCII(value):
		s.fault = BadField
	case strings.HasPrefix(name, ":"):
		s.fault = s.addPseudo(name, value)
	case !isFieldName(name):
		s.fault = BadField
	case neverIndexed:
		s.fault = s.addRegular(message.Field{Name: name, Value: value, Secrecy: message.NeverIndexed})
	default:
		s.fault = s.addRegular(message.Field{Name: name, Value: value})
	}
	return s.fault == NoFault
}

// Refuse records a fault that the codec found. The section must be given no more fields.
func (s *Section) Refuse(fault Fault) { s.fault = fault }

// End follows the last field.
func (s *Section) End() {
	if len(s.crumbs) > 1 {
		s.fields[s.cookie].Value = strings.Join(s.crumbs, "; ")
	}
}

func (s *Section) addPseudo(name, value string) Fault {
	var (
		which pseudoSet
		slot  *string
		valid bool
	)
	switch name {
	case ":method":
		which, slot, valid = hasMethod, &s.method, isToken(value)
	case ":scheme":
		which, slot, valid = hasScheme, &s.scheme, isScheme(value)
	case ":authority":
		which, slot, valid = hasAuthority, &s.authority, isAuthority(value)
	case ":path":
		which, slot, valid = hasPath, &s.path, isPath(value)
	case ":protocol":
		which, slot, valid = hasProtocol, &s.protocol, isProtocol(value)
	case ":status":
		which, slot, valid = hasStatus, &s.status, len(value) == 3 && value[0] != '0' && isDigits(value)
	}
	if !valid || s.hasFields || s.present&which != 0 {
		return BadPseudoHeader
	}
	s.present |= which
	*slot = value
	return NoFault
}

func (s *Section) addRegular(f message.Field) Fault {
	s.hasFields = true
	switch f.Name {
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return ConnectionField
	case "te":
		if !strings.EqualFold(f.Value, "trailers") {
			return ConnectionField
		}
	case "host":
		if s.hasHost || !isAuthority(f.Value) {
			return BadHost
		}
		s.host, s.hasHost = f.Value, true
		return NoFault
	case "content-length":
		length, err := strconv.ParseUint(f.Value, 10, 63)
		if err != nil || s.contentLength != message.UnknownLength {
			return BadContentLength
		}
		s.contentLength = int64(length)
	case "cookie":
		if s.crumbs = append(s.crumbs, f.Value); len(s.crumbs) > 1 {
			joined := &s.fields[s.cookie]
			joined.Secrecy = max(joined.Secrecy, f.Secrecy)
			return NoFault
		}
		s.cookie = len(s.fields)
	}
	if s.fields = append(s.fields, f); len(s.fields) > s.MaxCount {
		return TooMany
	}
	return NoFault
}

// ContentLength is as declared, or message.UnknownLength.
func (s *Section) ContentLength() int64 { return s.contentLength }

// CopyFields appends the ordinary fields to h.
func (s *Section) CopyFields(h *message.Header) { h.AddFields(s.fields) }

// Status checks the section as a response's.
func (s *Section) Status() (int, Fault) {
	status, _ := strconv.Atoi(s.status)
	if s.fault == NoFault && (s.present != hasStatus || status == 101) {
		return 0, BadPseudoHeader
	}
	return status, s.fault
}

// Trailer checks the section as a trailer, and returns nil for one without fields.
func (s *Section) Trailer() (*message.Header, Fault) {
	switch {
	case s.fault != NoFault:
		return nil, s.fault
	case s.present != 0:
		return nil, BadPseudoHeader
	case len(s.fields) == 0:
		return nil, NoFault
	}
	trailer := new(message.Header)
	s.CopyFields(trailer)
	return trailer, NoFault
}

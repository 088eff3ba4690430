package http2

import (
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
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

// headerBlock decodes one block after another, and applies the rules that hold for
// requests, responses and trailers alike. It belongs to the reader.
type headerBlock struct {
	decoder            *hpack.Decoder
	maxCount, maxBytes int
	// trimValues forgives whitespace around a value. gRPC servers send status messages
	// that end in a space.
	trimValues bool

	fields []message.Field
	crumbs []string
	blockState
}

// blockState is what starts afresh with each block.
type blockState struct {
	id        uint32
	endStream bool
	// incomplete is set from the start of HEADERS to the end of the last CONTINUATION.
	incomplete bool
	// firstPause is when we first had to wait for the rest.
	firstPause time.Time
	encoded    []byte
	frames     int

	// violation is the first one. The fields that follow it are dropped.
	violation violation
	size      int
	present   pseudoSet

	method, scheme, authority, path, protocol, status string

	host               string
	hasHost, hasFields bool
	contentLength      int64
	// cookie is where in fields the crumbs are joined.
	cookie int
}

func (b *headerBlock) init(opts *codec.Options, maxBytes int) {
	b.maxCount, b.maxBytes = opts.MaxHeaderCount, maxBytes
	b.decoder = hpack.NewDecoder(defaultTableSize, b.addField)
	b.decoder.SetAllowedMaxDynamicTableSize(max(opts.HTTP2.HPACKTableSize, defaultTableSize))
}

// limitTable applies a size below the default, once the peer has acknowledged it.
func (b *headerBlock) limitTable(size uint32) {
	if size < defaultTableSize {
		b.decoder.SetAllowedMaxDynamicTableSize(size)
		b.decoder.SetMaxDynamicTableSize(size)
	}
}

func (b *headerBlock) begin(id uint32, endStream bool) {
	clear(b.fields)
	clear(b.crumbs)
	b.fields, b.crumbs = b.fields[:0], b.crumbs[:0]
	b.blockState = blockState{id: id, endStream: endStream, incomplete: true, contentLength: message.UnknownLength}
	b.decoder.SetEmitEnabled(true)
}

// add takes a fragment, and with the last one decodes the block. A block well over the
// limit is still decoded, to keep the table in step, but one without end is a flood.
func (b *headerBlock) add(fragment []byte, last bool) error {
	const tolerance, spareFrames, honestFrameSize = 256 << 10, 32, 4 << 10
	maxEncoded := 2*b.maxBytes + tolerance
	if b.frames++; b.frames > spareFrames+maxEncoded/honestFrameSize || len(b.encoded)+len(fragment) > maxEncoded {
		return floodError("CONTINUATION frames")
	}
	if !last {
		b.encoded = append(b.encoded, fragment...)
		return nil
	}
	if len(b.encoded) > 0 {
		fragment = append(b.encoded, fragment...)
	}
	b.incomplete, b.encoded = false, nil
	if _, err := b.decoder.Write(fragment); err != nil || b.decoder.Close() != nil {
		return &connError{http2.ErrCodeCompression, "a header block cannot be decoded"}
	}
	if len(b.crumbs) > 1 {
		b.fields[b.cookie].Value = strings.Join(b.crumbs, "; ")
	}
	return nil
}

func (b *headerBlock) reject(v violation) {
	b.violation = v
	b.decoder.SetEmitEnabled(false)
}

func (b *headerBlock) addField(f hpack.HeaderField) {
	if b.trimValues {
		f.Value = strings.Trim(f.Value, " \t")
	}
	var v violation
	switch b.size += len(f.Name) + len(f.Value); {
	case b.size > b.maxBytes:
		v = headersTooLarge
	case !isFieldValue(f.Value):
		v = badField
	case f.IsPseudo():
		v = b.addPseudo(f.Name, f.Value)
	case !isFieldName(f.Name):
		v = badField
	default:
		v = b.addRegular(f)
	}
	if v != noViolation {
		b.reject(v)
	}
}

func (b *headerBlock) addPseudo(name, value string) violation {
	var (
		which pseudoSet
		slot  *string
		valid bool
	)
	switch name {
	case ":method":
		which, slot, valid = hasMethod, &b.method, isToken(value)
	case ":scheme":
		which, slot, valid = hasScheme, &b.scheme, isScheme(value)
	case ":authority":
		which, slot, valid = hasAuthority, &b.authority, isAuthority(value)
	case ":path":
		which, slot, valid = hasPath, &b.path, isPath(value)
	case ":protocol":
		which, slot, valid = hasProtocol, &b.protocol, isProtocol(value)
	case ":status":
		which, slot, valid = hasStatus, &b.status, len(value) == 3 && value[0] != '0' && isDigits(value)
	}
	if !valid || b.hasFields || b.present&which != 0 {
		return badPseudoHeader
	}
	b.present |= which
	*slot = value
	return noViolation
}

func (b *headerBlock) addRegular(f hpack.HeaderField) violation {
	b.hasFields = true
	field := message.Field{Name: f.Name, Value: f.Value}
	if f.Sensitive {
		field.Secrecy = message.NeverIndexed
	}
	switch f.Name {
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return connectionField
	case "te":
		if !strings.EqualFold(f.Value, "trailers") {
			return connectionField
		}
	case "host":
		if b.hasHost || !isAuthority(f.Value) {
			return badHost
		}
		b.host, b.hasHost = f.Value, true
		return noViolation
	case "content-length":
		length, err := strconv.ParseUint(f.Value, 10, 63)
		if err != nil || b.contentLength != message.UnknownLength {
			return badContentLength
		}
		b.contentLength = int64(length)
	case "cookie":
		if b.crumbs = append(b.crumbs, f.Value); len(b.crumbs) > 1 {
			joined := &b.fields[b.cookie]
			joined.Secrecy = max(joined.Secrecy, field.Secrecy)
			return noViolation
		}
		b.cookie = len(b.fields)
	}
	if b.fields = append(b.fields, field); len(b.fields) > b.maxCount {
		return tooManyHeaders
	}
	return noViolation
}

func (b *headerBlock) copyFields(h *message.Header) {
	for _, f := range b.fields {
		h.AddField(f)
	}
}

func isToken(s string) bool { return httpguts.ValidHeaderFieldName(s) }

func isFieldName(s string) bool {
	for _, c := range []byte(s) {
		if !httpguts.IsTokenRune(rune(c)) || 'A' <= c && c <= 'Z' {
			return false
		}
	}
	return s != ""
}

func isFieldValue(s string) bool {
	for _, c := range []byte(s) {
		if c < ' ' && c != '\t' || c == 0x7f {
			return false
		}
	}
	// Of the bytes up to the space, only whitespace is left.
	return s == "" || s[0] > ' ' && s[len(s)-1] > ' '
}

// isPath is given a valid field value, so only whitespace could still end a request line.
func isPath(s string) bool {
	return s == "*" || strings.HasPrefix(s, "/") && strings.IndexByte(s, ' ') < 0 && strings.IndexByte(s, '\t') < 0
}

func isAuthority(s string) bool { return s != "" && httpguts.ValidHostHeader(s) }

func isProtocol(s string) bool {
	name, version, versioned := strings.Cut(s, "/")
	return isToken(name) && (!versioned || isToken(version))
}

func isScheme(s string) bool {
	for i, c := range []byte(s) {
		letter := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
		if !letter && (i == 0 || strings.IndexByte("0123456789+-.", c) < 0) {
			return false
		}
	}
	return s != ""
}

func isDigits(s string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool { return c < '0' || c > '9' })
}

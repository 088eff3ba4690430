// Package format compiles Envoy's format strings, such as "%REQ(:METHOD)% %RESPONSE_CODE%",
// for access logs and for the values of headers.
package format

import (
	"regexp"
	"strconv"
	"strings"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Input is the exchange or the TCP connection that a template describes.
type Input struct {
	// Request and Response are nil for TCP, and Response is nil until there is one.
	Request  *message.Request
	Response *message.Response
	// Trailer is the response's. It may be nil.
	Trailer *message.Header
	// Info must not be nil.
	Info *message.Info
	// End is zero while the exchange is under way.
	End time.Time
	// Tokens says what a log hides besides the standard places. It may be nil.
	Tokens *TokenPlaces
	// LocalReplyBody is the body that a [Body] is about to replace.
	LocalReplyBody string
	// BodyMayQuote has LocalReplyBody escaped like any other value, as it may repeat a peer's words.
	BodyMayQuote bool
	// LogType is the occasion of a log's entry. It may be left out for the end of an exchange or of a TCP connection.
	LogType datav3.AccessLogType

	// forLog tells a command that redacts for itself to do so.
	forLog bool
}

// Occasion returns the LogType, or the one that its absence stands for.
func (in Input) Occasion() datav3.AccessLogType {
	switch {
	case in.LogType != datav3.AccessLogType_NotSet:
		return in.LogType
	case in.isTCP():
		return datav3.AccessLogType_TcpConnectionEnd
	}
	return datav3.AccessLogType_DownstreamEnd
}

func (in Input) end() time.Time {
	if in.End.IsZero() {
		return time.Now()
	}
	return in.End
}

// Template is a compiled format string. It is safe for concurrent use.
type Template struct {
	parts []part
	// absent is what a log shows for a missing value.
	absent string
}

// part is a command, or literal text if read is nil.
type part struct {
	literal string
	read    reader
	limit   int
}

const noLimit = -1

var commandSyntax = regexp.MustCompile(`^%([A-Z0-9_]+)(?:\((.*?)\))?(?::([0-9]+))?%`)

const percentFix = "write %% for a literal percent sign"

// Compile parses text, and reports at s what is wrong with it.
func Compile(s compile.Scope, text string) *Template { return CompileText(s, text, Options{}) }

// Options vary how a format is read and written.
type Options struct {
	// OmitEmpty leaves a missing value out, and in JSON its key too.
	OmitEmpty bool
	// ForLog accepts, with a note, the commands whose values the proxy does not record.
	ForLog bool
	// OnRequestDuration is called for %REQUEST_DURATION%, which is recorded only on demand. It may be nil.
	OnRequestDuration func()
	// CEL is for %CEL% and %TYPED_CEL%.
	CEL cel.Options

	// forClient is true for the body of a reply.
	forClient bool
}

// CompileText is [Compile] with options.
func CompileText(s compile.Scope, text string, opts Options) *Template {
	t := &Template{absent: "-"}
	if opts.OmitEmpty {
		t.absent = ""
	}
	for rest := text; rest != ""; {
		percent := strings.IndexByte(rest, '%')
		if percent < 0 {
			t.addLiteral(rest)
			break
		}
		t.addLiteral(rest[:percent])
		rest = rest[percent:]
		if strings.HasPrefix(rest, "%%") {
			t.addLiteral("%")
			rest = rest[2:]
			continue
		}
		match := commandSyntax.FindStringSubmatch(rest)
		if match == nil {
			// The text is not quoted: a header's value may be a secret.
			s.Failf(percentFix+", or a command such as %REQ(x-request-id)%",
				"the %% at position %d starts no format command", len(text)-len(rest)+1)
			break
		}
		t.addCommand(call{scope: s, opts: opts, name: match[1], argument: match[2]}, match[3])
		rest = rest[len(match[0]):]
	}
	return t
}

func (t *Template) addLiteral(text string) {
	if last := len(t.parts) - 1; last >= 0 && t.parts[last].read == nil {
		t.parts[last].literal += text
	} else if text != "" {
		t.parts = append(t.parts, part{literal: text})
	}
}

func (t *Template) addCommand(c call, length string) {
	read := c.compile()
	if read == nil {
		return
	}
	limit := noLimit
	if length != "" {
		var err error
		if limit, err = strconv.Atoi(length); err != nil {
			c.fail("has a length that is too large", "remove the length")
			return
		}
	}
	t.parts = append(t.parts, part{read: read, limit: limit})
}

// Constant returns the text of a template that holds no command.
func (t *Template) Constant() (string, bool) {
	switch {
	case len(t.parts) == 0:
		return "", true
	case len(t.parts) == 1 && t.parts[0].read == nil:
		return t.parts[0].literal, true
	}
	return "", false
}

// Header returns the value for a header. Missing values are empty, and control characters
// become spaces. credential is true if the value holds an injected credential or an
// environment variable, which is how a configuration passes a secret without holding it.
func (t *Template) Header(in Input) (text string, credential bool) {
	var room [128]byte
	joined := room[:0]
	for i := range t.parts {
		p := &t.parts[i]
		if p.read == nil {
			joined = append(joined, p.literal...)
			continue
		}
		v := p.read(in)
		credential = credential || v.secrecy == injected || v.secrecy == environmental
		if v = v.cut(p.limit); len(t.parts) == 1 && v.kind == textKind {
			return headerSafe(v.text), credential
		}
		joined = v.appendRaw(joined)
	}
	return headerSafe(string(joined)), credential
}

// Evaluation is the text of a template, for the proxy's own use.
type Evaluation struct {
	// Text is neither escaped nor redacted.
	Text string
	// Incomplete is true if a value was missing, and Secret if one was a credential,
	// ours or the client's, or an environment variable.
	Incomplete, Secret bool
}

// Evaluate writes missing values as a log does.
func (t *Template) Evaluate(in Input) (result Evaluation) {
	var room [128]byte
	joined := room[:0]
	for i := range t.parts {
		p := &t.parts[i]
		if p.read == nil {
			joined = append(joined, p.literal...)
		} else if v := p.read(in); v.kind == missingKind {
			joined, result.Incomplete = append(joined, t.absent...), true
		} else {
			result.Secret = result.Secret || v.secrecy == confidential || v.secrecy == injected || v.secrecy == environmental
			joined = v.cut(p.limit).appendRaw(joined)
		}
	}
	result.Text = string(joined)
	return result
}

// Append appends the text for a log. Missing values are "-", secrets are redacted, and
// control characters in values are escaped.
func (t *Template) Append(dst []byte, in Input) []byte {
	return t.appendEscaped(dst, in, forText)
}

func (t *Template) appendEscaped(dst []byte, in Input, style escaping) []byte {
	for i := range t.parts {
		p := &t.parts[i]
		if p.read == nil {
			dst = style.appendLiteral(dst, p.literal)
		} else if v := p.logged(in); v.kind == missingKind {
			dst = append(dst, t.absent...)
		} else {
			dst = style.appendValue(dst, v)
		}
	}
	return dst
}

// logged redacts before it cuts, so that a cut cannot hide what marks a secret.
func (p *part) logged(in Input) value {
	in.forLog = true
	v := in.redact(p.read(in))
	if v.secrecy == injected || v.secrecy == confidential {
		return v
	}
	return v.cut(p.limit)
}

func (in Input) redact(v value) value {
	switch v.secrecy {
	case injected, confidential:
		v.kind, v.text = textKind, message.Redacted
	case mayHoldQuery:
		if redacted := in.Tokens.redactQuery(v.text); redacted != v.text {
			v.kind, v.text = textKind, redacted // What was JSON may have lost its end.
		}
	}
	return v
}

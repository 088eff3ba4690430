package format

import (
	"cmp"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Body is a SubstitutionFormatString that renders the body of a reply. It is safe for concurrent use.
type Body struct {
	// Either json or text is set.
	json        *JSON
	text        *Template
	style       escaping
	contentType string
}

// CompileBody compiles cfg, which stands at s.
func CompileBody(s compile.Scope, cfg *corev3.SubstitutionFormatString) *Body {
	opts := CheckFormatters(s.Field("formatters"), cfg.GetFormatters())
	opts.OmitEmpty, opts.forClient = cfg.GetOmitEmptyValues(), true
	if object := cfg.GetJsonFormat(); object != nil {
		return &Body{json: CompileJSON(s.Field("json_format"), object, opts), contentType: cmp.Or(cfg.GetContentType(), "application/json")}
	}
	at, text := s.Field("text_format"), cfg.GetTextFormat()
	if source := cfg.GetTextFormatSource(); source != nil {
		at = s.Field("text_format_source")
		data, _ := compile.DataSource(at, source)
		text = string(data)
	}
	contentType := cmp.Or(cfg.GetContentType(), "text/plain")
	return &Body{text: CompileText(at, text, opts), style: escapingOf(contentType), contentType: contentType}
}

// escapingOf keeps a client's text from becoming part of a page's markup or a document's structure.
func escapingOf(contentType string) escaping {
	media, _, _ := strings.Cut(strings.ToLower(contentType), ";")
	switch media = strings.TrimSpace(media); {
	case strings.HasSuffix(media, "html"), strings.HasSuffix(media, "xml"):
		return forMarkupBody
	case strings.HasSuffix(media, "json"):
		return forJSONBody
	}
	return forPlainBody
}

// ContentType returns the configured type, or else that of plain text or JSON.
func (b *Body) ContentType() string { return b.contentType }

// Append appends the body, with secrets redacted. Values are escaped as the content type
// needs, apart from %LOCAL_REPLY_BODY% in a text format, unless that may quote a peer.
func (b *Body) Append(dst []byte, in Input) []byte {
	if b.json != nil {
		return b.json.Append(dst, in)
	}
	return b.text.appendEscaped(dst, in, b.style)
}

package format

import (
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/message"
)

const originalPath = "x-envoy-original-path"

// headerCommand compiles NAME or NAME?ALTERNATIVE.
func headerCommand(lookup func(in Input, name string) value) func(call) reader {
	return func(c call) reader {
		names := strings.Split(strings.ToLower(c.argument), "?")
		if len(names) > 2 {
			c.fail("has more than one alternative", "name at most two headers, as in (a?b)")
		}
		for _, name := range names {
			if !httpguts.ValidHeaderFieldName(strings.TrimPrefix(name, ":")) {
				c.fail("needs a valid header name", "write it as in %"+c.name+"(x-request-id)%")
				return nil
			}
		}
		return firstOf(lookup, names...)
	}
}

func firstOf(lookup func(in Input, name string) value, names ...string) reader {
	return func(in Input) value {
		for _, name := range names {
			if v := lookup(in, name); v.kind != missingKind {
				return v
			}
		}
		return value{}
	}
}

func requestHeader(in Input, name string) value {
	if in.Request == nil {
		return value{}
	}
	joined, found := in.Request.Lookup(name)
	return in.fieldValue(&in.Request.Header, name, joined, found)
}

func responseHeader(in Input, name string) value {
	if in.Response == nil {
		return value{}
	}
	joined, found := in.Response.Lookup(name)
	return in.fieldValue(&in.Response.Header, name, joined, found)
}

func responseTrailer(in Input, name string) value {
	if in.Trailer == nil {
		return value{}
	}
	joined, found := in.Trailer.Joined(name)
	return in.fieldValue(in.Trailer, name, joined, found)
}

func (in Input) fieldValue(header *message.Header, name, joined string, found bool) value {
	if !found {
		return value{}
	}
	v := text(joined)
	switch {
	case header.IsCredential(name):
		v.secrecy = injected
	case in.Tokens.hasHeader(name):
		v.secrecy = confidential
	default:
		// Not only :path: referer, location and others repeat a URL.
		v.secrecy = mayHoldQuery
	}
	return v
}

func withoutQuery(v value) value {
	v.text, _, _ = strings.Cut(v.text, "?")
	return v
}

// compilePath compiles PATH(QUERY:SOURCE), where both parts are optional.
func compilePath(c call) reader {
	query, source, _ := strings.Cut(c.argument, ":")
	var read reader
	switch source {
	case "", "ORIG_OR_PATH":
		read = firstOf(requestHeader, originalPath, ":path")
	case "ORIG":
		read = firstOf(requestHeader, originalPath)
	case "PATH":
		read = firstOf(requestHeader, ":path")
	default:
		c.fail("has an unknown source", "write ORIG, PATH or ORIG_OR_PATH after the colon")
		return nil
	}
	switch query {
	case "", "WQ":
		return read
	case "NQ":
		return func(in Input) value { return withoutQuery(read(in)) }
	}
	c.fail("has an unknown option", "write WQ to keep the query, or NQ to leave it out")
	return nil
}

func compileQueryParameter(c call) reader {
	if c.argument == "" {
		c.fail("names no parameter", "write %QUERY_PARAM(name)%")
		return nil
	}
	return func(in Input) value {
		if in.Request == nil {
			return value{}
		}
		_, query := in.Request.SplitPath()
		for parameter := range strings.SplitSeq(query, "&") {
			if name, setting, _ := strings.Cut(parameter, "="); name == c.argument {
				if decoded, err := url.PathUnescape(setting); err == nil {
					setting = decoded
				}
				if in.Tokens.hasParam(name) {
					return value{kind: textKind, secrecy: confidential, text: setting}
				}
				return value{kind: textKind, secrecy: mayHoldQuery, text: setting}
			}
		}
		return value{}
	}
}

package explain

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
)

// Question is a request, as a command line gives it.
type Question struct {
	Method string
	// URL is host:port for CONNECT.
	URL string
	// Headers are each "name: value".
	Headers []string
	// Caller is taken at its word: it is one of a gate's callers, or else the name in a client certificate.
	Caller string
	// Listener may be empty if the URL leaves no doubt.
	Listener string
}

// target is a parsed question. Its scheme and path are empty for CONNECT.
type target struct {
	method, scheme, authority, path string
	to                              destination.Destination
	headers                         []message.Field
}

// parse does without net/url, since the path must be judged byte for byte. Its errors quote nothing that may be a secret.
func (q *Question) parse() (t target, err error) {
	if t.method = q.Method; !httpguts.ValidHeaderFieldName(t.method) || t.method != strings.ToUpper(t.method) {
		return t, errors.New("the first argument is not a method; write it in capitals, as in GET")
	}
	if strings.ContainsFunc(q.URL, func(r rune) bool { return r <= ' ' || r == 0x7f }) {
		return t, errors.New("the URL has white space or a control character; percent-encode it")
	}
	var defaultPort uint16
	if t.authority = q.URL; t.method != "CONNECT" {
		scheme, rest, _ := strings.Cut(q.URL, "://")
		if t.scheme = strings.ToLower(scheme); t.scheme != "http" && t.scheme != "https" {
			return t, errors.New("the URL does not start with https:// or http://; write it whole")
		}
		rest, _, _ = strings.Cut(rest, "#")
		end := strings.IndexAny(rest+"/", "/?")
		t.authority, t.path, defaultPort = rest[:end], "/"+strings.TrimPrefix(rest[end:], "/"), destination.DefaultPort(t.scheme)
	} else if strings.Contains(q.URL, "/") {
		return t, errors.New("CONNECT takes no URL; write host:port")
	}
	if t.to, err = destination.Parse(t.authority, defaultPort); err != nil {
		return t, fmt.Errorf("in the URL, %w", err)
	}
	for i, line := range q.Headers {
		name, value, ok := strings.Cut(line, ":")
		if !ok || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return t, fmt.Errorf("header %d is not valid; write it like -H 'name: value'", i+1)
		}
		t.headers = append(t.headers, message.Field{Name: strings.ToLower(name), Value: strings.Trim(value, " \t")})
	}
	return t, nil
}

// String leaves out the query.
func (t target) String() string {
	if t.scheme == "" {
		return t.method + " " + t.authority
	}
	path, _, _ := strings.Cut(t.path, "?")
	return t.method + " " + t.scheme + "://" + t.authority + path
}

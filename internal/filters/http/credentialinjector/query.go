package credentialinjector

import (
	"net/url"
	"slices"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// target is a request's path, taken apart without being decoded.
type target struct {
	path string
	// pairs are the query's, each as name=value.
	pairs []string
	// fragment has its "#".
	fragment string
}

func parseTarget(text string) (t target) {
	if at := strings.IndexByte(text, '#'); at >= 0 {
		text, t.fragment = text[:at], text[at:]
	}
	var query string
	if t.path, query, _ = strings.Cut(text, "?"); query != "" {
		t.pairs = strings.Split(query, "&")
	}
	return t
}

func (t target) String() string {
	if len(t.pairs) == 0 {
		return t.path + t.fragment
	}
	return t.path + "?" + strings.Join(t.pairs, "&") + t.fragment
}

// escape writes a space as %20, which every server reads as one.
func escape(text string) string { return strings.ReplaceAll(url.QueryEscape(text), "+", "%20") }

// unescape leaves text as it is if it is malformed.
func unescape(text string) string {
	if decoded, err := url.QueryUnescape(text); err == nil {
		return decoded
	}
	return text
}

func nameOf(pair string) string {
	name, _, _ := strings.Cut(pair, "=")
	return unescape(name)
}

// parameter is the decoded name of a query parameter.
type parameter string

func (p parameter) names(pair string) bool { return nameOf(pair) == string(p) }

// editOnSending has edit change req's target as it is written, after any edit that came before.
func editOnSending(req *message.Request, edit func(*target)) {
	earlier := req.AddSecrets
	req.AddSecrets = func(path string) string {
		if earlier != nil {
			path = earlier(path)
		}
		t := parseTarget(path)
		edit(&t)
		return t.String()
	}
}

type queryForm struct{ name parameter }

func (f queryForm) place(req *message.Request) place {
	if !strings.HasPrefix(req.Path, "/") {
		return absent // CONNECT and "OPTIONS *" have no query.
	}
	return takenIf(slices.ContainsFunc(parseTarget(req.Path).pairs, f.name.names))
}

func (f queryForm) bind(secrets values) (injection, string) {
	encoded := escape(secrets[mainPart])
	pair := escape(string(f.name)) + "=" + encoded
	edit := func(t *target) { t.pairs = append(slices.DeleteFunc(t.pairs, f.name.names), pair) }
	return func(req *message.Request) { editOnSending(req, edit) }, encoded
}

package extauthz

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sendling/sendling/internal/lookup"
)

// changeQuery sets parameters, and then removes some. A server is to send them percent-encoded.
// What it did not encode is an error if strict, and is otherwise encoded here.
func changeQuery(path string, d *decision, strict bool) (string, error) {
	if path == "" {
		return path, nil // CONNECT has no query.
	}
	changed := path
	for _, parameter := range d.setQuery {
		key, value := escapeQuery(parameter.GetKey(), "&="), escapeQuery(parameter.GetValue(), "&")
		if strict && (key != parameter.GetKey() || value != parameter.GetValue()) {
			return path, errors.New("a query parameter is not percent-encoded")
		}
		changed = strings.TrimSuffix(lookup.WithoutQuery(changed, key), "?")
		if strings.Contains(changed, "?") {
			changed += "&" + key + "=" + value
		} else {
			changed += "?" + key + "=" + value
		}
	}
	for _, key := range d.removeQuery {
		changed = lookup.WithoutQuery(changed, key)
	}
	return changed, nil
}

// escapeQuery encodes the delimiters, and whatever cannot stand in a query.
func escapeQuery(text, delimiters string) string {
	var escaped strings.Builder
	for _, c := range []byte(text) {
		if c <= ' ' || c > '~' || c == '#' || strings.IndexByte(delimiters, c) >= 0 {
			fmt.Fprintf(&escaped, "%%%02X", c)
		} else {
			escaped.WriteByte(c)
		}
	}
	return escaped.String()
}

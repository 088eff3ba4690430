// Package tokenreply finds a token and its expiry in JSON. No error quotes the JSON.
package tokenreply

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
)

// Object is a JSON object. It is nil for anything else.
type Object map[string]json.RawMessage

// Decode returns the object in data, or nil.
func Decode(data []byte) (object Object) {
	if json.Unmarshal(data, &object) != nil {
		return nil
	}
	return object
}

// Object returns the member that is an object, or nil.
func (o Object) Object(name string) Object { return Decode(o[name]) }

// Text returns the member that is a string, or "".
func (o Object) Text(name string) (text string) {
	if json.Unmarshal(o[name], &text) != nil {
		return ""
	}
	return text
}

// CheckField reports at s a dotted path that can lead nowhere. An empty one is none.
func CheckField(s compile.Scope, field string) {
	if field != "" && (slices.Contains(strings.Split(field, "."), "") || strings.HasPrefix(field, "$.")) {
		s.Fail("this is not a dotted path", "write it like status.token")
	}
}

// Parse returns the token at the dotted path field or, if that is empty, under one of the usual
// names. A lifetime counts from requested, since the reply may have been slow.
func Parse(data []byte, field string, requested time.Time) (*source.Value, error) {
	top := Decode(data)
	if top == nil {
		return nil, errors.New("it is not a JSON object")
	}
	fields := []string{field}
	if field == "" {
		fields = []string{"access_token", "accessToken", "token", "id_token", "value", "status.token", "auth.client_token"}
	}
	for _, field := range fields {
		holder, names := top, strings.Split(field, ".")
		for _, name := range names[:len(names)-1] {
			holder = holder.Object(name)
		}
		token := strings.TrimSpace(holder.Text(names[len(names)-1]))
		if token == "" {
			continue
		}
		expires, err := holder.expiry(requested)
		if err == nil && expires.IsZero() {
			expires, err = top.expiry(requested)
		}
		if err != nil {
			return nil, err
		}
		return source.NewText(token, expires), nil
	}
	if field == "" {
		return nil, errors.New("it has no token under any usual name; give its path as json_field")
	}
	return nil, fmt.Errorf("it has no text at %s", field)
}

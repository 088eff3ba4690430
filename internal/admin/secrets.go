package admin

import (
	"slices"
	"strings"

	"github.com/cncf/xds/go/udpa/annotations"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// isSecretField goes beyond Envoy's annotations, which miss many places where users put secrets.
func isSecretField(msg protoreflect.Message, field protoreflect.FieldDescriptor) bool {
	if sensitive, _ := proto.GetExtension(field.Options(), annotations.E_Sensitive).(bool); sensitive {
		return true
	}
	name := string(field.Name())
	switch {
	case name == "local_jwks":
		// A key set may hold HMAC keys. The name of its file is worth showing.
		source := msg.Get(field).Message()
		return stringField(source, "filename") == "" && stringField(source, "environment_variable") == ""
	case isNamedValue(msg.Descriptor()) && name != "name" && name != "key" && (isText(field) || field.Message() != nil):
		return suggestsCredential(stringField(msg, "name") + " " + stringField(msg, "key"))
	case isText(field) || field.Message() != nil && field.Message().Name() == "DataSource":
		endings := []string{"password", "secret", "_token", "private_key", "json_key", "api_key"}
		return slices.ContainsFunc(endings, func(ending string) bool { return strings.HasSuffix(name, ending) })
	}
	return false
}

// isNamedValue reports whether the type sets or matches a header, a parameter or the like.
func isNamedValue(message protoreflect.MessageDescriptor) bool {
	has := func(name protoreflect.Name) bool { return message.Fields().ByName(name) != nil }
	return (has("name") || has("key")) && (has("value") || has("string_match"))
}

// suggestsCredential judges the name of a header, a parameter or a metadata key.
func suggestsCredential(name string) bool {
	// Of the names with "auth" in them, these say only where a request is going.
	name = strings.ReplaceAll(strings.ToLower(name), "authority", "")
	words := []string{"auth", "cookie", "key", "token", "secret", "passw", "credential", "signature", "session", "jwt", "bearer", "assertion"}
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) })
}

// looksLikeCredential recognises one by its form, wherever it stands.
func looksLikeCredential(text string) bool {
	scheme, rest, _ := strings.Cut(text, " ")
	hasScheme := strings.EqualFold(scheme, "Bearer") || strings.EqualFold(scheme, "Basic")
	return hasScheme && len(strings.Fields(rest)) == 1 || holdsPrivateKey(text)
}

// holdsPrivateKey finds a key wherever it was pasted, such as after a certificate chain.
func holdsPrivateKey(text string) bool { return strings.Contains(text, "PRIVATE KEY-----") }

// redactURIs hides the user-info of the URIs in text, and their parameters that look like
// credentials. If text is known to be a URI, it may lack a scheme.
func redactURIs(text string, isURI bool) string {
	pieces := strings.Split(text, "://")
	for i, piece := range pieces {
		if i == 0 && (!isURI || len(pieces) > 1) {
			continue
		}
		end := strings.IndexAny(piece+"/", "/ \n")
		if at := strings.LastIndexByte(piece[:end], '@'); at >= 0 {
			pieces[i] = redacted + piece[at:]
		}
	}
	base, rawQuery, hasQuery := strings.Cut(strings.Join(pieces, "://"), "?")
	if !hasQuery {
		return base
	}
	pairs := strings.Split(rawQuery, "&")
	for i, pair := range pairs {
		if name, _, ok := strings.Cut(pair, "="); ok && !strings.ContainsAny(name, " %\"") && suggestsCredential(name) {
			pairs[i] = name + "=" + redacted
		}
	}
	return base + "?" + strings.Join(pairs, "&")
}

// redactProse hides what looks like a credential in an error's text, which may quote a control plane's.
func redactProse(text string) string {
	if start := strings.Index(text, "-----BEGIN"); holdsPrivateKey(text) {
		text = text[:max(start, 0)] + redacted
	}
	for _, scheme := range []string{"Bearer ", "Basic "} {
		pieces := strings.Split(text, scheme)
		for i := 1; i < len(pieces); i++ {
			pieces[i] = redacted + pieces[i][strings.IndexAny(pieces[i]+" ", " \"\n"):]
		}
		text = strings.Join(pieces, scheme)
	}
	return redactURIs(strings.ToValidUTF8(text, "\ufffd"), false)
}

func isText(field protoreflect.FieldDescriptor) bool {
	return field.Kind() == protoreflect.StringKind || field.Kind() == protoreflect.BytesKind
}

// isFreeForm reports whether the field takes text or JSON of the user's own design.
func isFreeForm(field protoreflect.FieldDescriptor) bool {
	return isText(field) || field.Message() != nil && field.Message().FullName() == "google.protobuf.Value"
}

// stringField returns "" if msg has no such field.
func stringField(msg protoreflect.Message, name protoreflect.Name) string {
	field := msg.Descriptor().Fields().ByName(name)
	if field == nil || field.Kind() != protoreflect.StringKind || field.IsList() {
		return ""
	}
	return msg.Get(field).String()
}

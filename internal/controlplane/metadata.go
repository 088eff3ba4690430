package controlplane

import (
	"regexp"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const authorization = "authorization"

// metadataEntry is one of initial_metadata. A binary value is not encoded yet.
type metadataEntry struct{ key, value string }

func isBinary(key string) bool { return strings.HasSuffix(key, "-bin") }

func compileMetadata(s compile.Scope, list []*corev3.HeaderValue) []metadataEntry {
	entries := make([]metadataEntry, len(list))
	for i, cfg := range list {
		entries[i] = metadataEntry{key: compileMetadataKey(s.Index(i).Field("key"), cfg.GetKey()), value: cfg.GetValue()}
		if !isBinary(entries[i].key) {
			entries[i].value = compileMetadataText(s.Index(i).Field("value"), cfg.GetValue())
		}
	}
	return entries
}

func compileMetadataKey(s compile.Scope, key string) string {
	key = compile.HeaderName(s, key)
	if slices.Contains([]string{"host", "te", "content-type"}, key) {
		s.Failf("remove it; envoy_grpc.authority or the channel argument grpc.default_authority sets the host", "%s cannot be metadata", key)
	}
	return key
}

// requestless matches those parts of a format string that start with % and need no request.
var requestless = regexp.MustCompile(`%%|%ENVIRONMENT(\([^)]*\))?(:[0-9]+)?%`)

func refersToRequest(text string) bool {
	return strings.Contains(requestless.ReplaceAllString(text, ""), "%")
}

func compileMetadataText(s compile.Scope, text string) string {
	if refersToRequest(text) {
		s.Fail("it has a % that is stray or refers to a request, and this stream has none",
			"write plain text, with %ENVIRONMENT(NAME)% for a variable and %% for a percent sign")
		return ""
	}
	if !httpguts.ValidHeaderFieldValue(text) {
		s.Fail("it holds a control character", "remove that, or end the key in -bin")
	}
	value, _ := format.Compile(s, text).Header(format.Input{Info: new(message.Info)})
	// A variable that was filled from a file often ends in a line break, which is a space by now.
	return strings.Trim(value, " \t")
}

// credentialsAmong returns the entries that are evidently tokens, for a lock-out to name.
func credentialsAmong(entries []metadataEntry) (own []ownCredential) {
	for _, entry := range entries {
		if entry.key == authorization || !tokentext.Expiry(entry.value).IsZero() {
			own = append(own, tokenCredential(source{name: "initial_metadata " + entry.key, data: []byte(entry.value)}))
		}
	}
	return own
}

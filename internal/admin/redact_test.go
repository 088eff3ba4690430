package admin

import (
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
)

func TestCredentialUnderAnInnocentHeaderIsRedacted(t *testing.T) {
	for value, want := range map[string]string{"Bearer abc": redacted, "basic YTpi": redacted, "basic": "basic"} {
		header := &corev3.HeaderValue{Key: "x-backend", Value: value}
		redact(header.ProtoReflect(), false)
		if header.GetKey() != "x-backend" || header.GetValue() != want {
			t.Errorf("%q became %v, want the value %q", value, header, want)
		}
	}
}

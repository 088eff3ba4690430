package admin

import (
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile/compiletest"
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

func TestWhatIsWrittenIntoASourceIsRedacted(t *testing.T) {
	for text, kept := range map[string]string{
		`command {run: ["helper", "--pin", "hunter2"]}`:                                    "helper",
		`url {url: "https://a.test/id?code=hunter2&hunter2"}`:                              "a.test/id",
		`url {headers {key: "x-tenant" value: "hunter2"}}`:                                 "x-tenant",
		`istio_ca {headers {key: "x-tenant" value: "hunter2"}}`:                            "x-tenant",
		`oauth2 {params {key: "pin" value: "hunter2"} client {secret {file: "a.txt"}}}`:    "a.txt",
		`ca_bundle {jwt_bearer {sign {audience: "a"} url: "https://a.test/?sig=hunter2"}}`: "a.test",
		`github_app {permissions {key: "contents" value: "read"}}`:                         "read",
	} {
		got := redactedCopy(compiletest.Parse(t, new(secretsv1.Source), text)).String()
		if strings.Contains(got, "hunter2") || !strings.Contains(got, kept) {
			t.Errorf("%s became %s", text, got)
		}
	}
}

package config_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sendling/sendling/config"
)

func TestSlipsAreNamed(t *testing.T) {
	for _, tc := range []struct{ name, text, want string }{
		{"code fence", "```yaml\nnode: {id: a}\n```", ":1: this line is a Markdown code fence"},
		{"comment before JSON", "// mine\n{\n\"node\": {}\n}", ":1: neither YAML nor JSON has this kind of comment"},
		{"comment in JSON", "{\n\"node\": {}\n// mine\n}", ":3: neither YAML nor JSON has this kind of comment"},
		{"variable", "node: {id: ${ID}}", ":1: variables are not expanded"},
		{"bare star", "node: {client_features: [*]}", `put quotes around a value that begins with "*"`},
		{"too little indentation", "clusters: []", "it may belong under static_resources"},
		{"untyped config", "bootstrap_extensions: [{name: a, config: {}}]", `write typed_config, with an "@type"`},
	} {
		t.Run(tc.name, func(t *testing.T) {
			bootstrap, err := config.Read(config.Source{YAML: tc.text})
			if err == nil {
				err = bootstrap.Err()
			}
			if err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("error = %v, want one with %q", err, tc.want)
			}
		})
	}
}

func TestRepeatedKeyWarns(t *testing.T) {
	bootstrap, err := config.Read(config.Source{YAML: `static_resources:
  clusters: [{name: lost}]
  clusters: [&a {name: a}, {<<: *a, name: b}]`})
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"--config-yaml:2: a key comes again on line 3, so its value here is ignored; merge the two"}
	if got := bootstrap.Warnings(); !slices.Equal(got, want) {
		t.Errorf("warnings = %q, want %q", got, want)
	}
}

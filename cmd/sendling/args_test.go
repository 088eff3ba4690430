package main

import (
	"slices"
	"testing"

	"github.com/spf13/pflag"
)

func TestNormaliseArgs(t *testing.T) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	declareFlags(flags)
	for _, tt := range []struct{ given, want []string }{
		{[]string{"-l debug", "--config-yaml a: b"}, []string{"-l", "debug", "--config-yaml", "a: b"}},
		{[]string{"--config-yaml=a: b"}, []string{"--config-yaml=a: b"}},
		{[]string{"--log-format", "-l %v"}, []string{"--log-format", "-l %v"}},
		{[]string{"--log-format", "--", "--cpuset-threads", "--", "--run-id", "1"}, []string{"--log-format", "--", "--cpuset-threads"}},
		{[]string{"--", "demo"}, nil},
		{[]string{"/usr/local/bin/envoy", "-c envoy"}, []string{"-c", "envoy"}},
		{[]string{"sendling", "sds", "-l x"}, []string{"sds", "-l x"}},
		{[]string{"--nothing here", "-c"}, []string{"--nothing here", "-c"}},
		{[]string{"demo", "--", "-l x"}, []string{"demo", "--", "-l x"}},
	} {
		if got := normaliseArgs(flags, tt.given); !slices.Equal(got, tt.want) {
			t.Errorf("%q became %q, want %q", tt.given, got, tt.want)
		}
	}
}

package main

import (
	"testing"

	"github.com/spf13/pflag"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

func TestEachOfferedWordIsAccepted(t *testing.T) {
	for name, words := range flagChoices() {
		for _, word := range words {
			flags := pflag.NewFlagSet("", pflag.ContinueOnError)
			c := declareFlags(flags)
			flags.AddFlag(newMeshCommand().Flags().Lookup("role"))
			err := flags.Parse([]string{"-c", "file", "--" + name, word})
			if err == nil {
				err = c.resolve()
			}
			if err == nil {
				_, err = logging.ParseLevel(c.LogLevel)
			}
			if err != nil {
				t.Errorf("--%s %s: %v", name, word, err)
			}
		}
	}
}

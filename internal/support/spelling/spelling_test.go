package spelling_test

import (
	"testing"

	"github.com/sendling/sendling/internal/support/spelling"
)

func TestNearest(t *testing.T) {
	candidates := []string{"name", "routes", "route", "connect_timeout"}
	for word, want := range map[string]string{
		"naem": "name", "rout": "route", "routess": "routes", "Connect-Timeout": "connect_timeout", "conectTimeot": "connect_timeout",
		"type": "", "timeout": "", "": "",
	} {
		if got, ok := spelling.Nearest(word, candidates); got != want || ok != (want != "") {
			t.Errorf("Nearest(%q) = %q, %t, want %q", word, got, ok, want)
		}
	}
}

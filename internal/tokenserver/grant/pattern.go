package grant

import (
	"regexp"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// pattern matches the whole of a text. * stands for any text without a /, and ** for any text.
type pattern = *regexp.Regexp

func compilePattern(s compile.Scope, text string) pattern {
	if text == "" {
		s.Fail("it is empty", "give a name, or a pattern with *")
	}
	wildcards := strings.NewReplacer(`\*\*`, `.*`, `\*`, `[^/]*`)
	return regexp.MustCompile(`(?s)^` + wildcards.Replace(regexp.QuoteMeta(strings.ToValidUTF8(text, "\ufffd"))) + `$`)
}

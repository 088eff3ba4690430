package support

import (
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/support/spelling"
)

// explain turns the reason that protoc-gen-validate gives into a cause and a fix.
func explain(reason string) (cause, fix string) {
	var rest string
	begins := func(prefix string) (ok bool) {
		rest, ok = strings.CutPrefix(reason, prefix)
		return ok
	}
	switch {
	case begins("value is required"):
		return "this field is required", "set it"
	case begins("value length must be at least 1 "):
		return "a value is required", "set it to text that is not empty"
	case begins("value must contain at least 1 "):
		return "at least one entry is required", "add one"
	case begins("value length must be "):
		return "the value has the wrong length", "make it " + strings.Replace(rest, "runes", "characters", 1)
	case begins("value must contain "):
		return "the number of entries is wrong", "give it " + strings.NewReplacer("item(s)", "entries", "pair(s)", "entries").Replace(rest)
	case begins("repeated value must contain unique items"):
		return "this entry is repeated", "remove it"
	case begins("value does not match regex pattern "):
		return explainPattern(rest)
	case begins("value must be one of the defined enum values"):
		return "the enum has no such value", "write the name of one of its values"
	case begins("value must be in list "):
		return "the value is not allowed", "use " + spelling.Alternatives(strings.Fields(strings.Trim(rest, "[]")))
	case begins("value must not be in list "):
		return "the value is missing or not allowed", "set it to something other than " + spelling.Alternatives(strings.Fields(strings.Trim(rest, "[]")))
	case begins("value must equal "):
		return "the value is not allowed", "set it to " + rest
	case begins("value must be inside range "):
		return "the value is out of range", "make it " + describeRange(rest)
	case begins("value must be greater "), begins("value must be less "), begins("value must be outside range "):
		return "the value is out of range", "make it " + inSeconds(strings.TrimPrefix(reason, "value must be "))
	case begins("value must be "):
		return "the value is not valid", "make it " + rest
	}
	return "the " + reason, "correct it"
}

func explainPattern(quoted string) (cause, fix string) {
	switch {
	case strings.HasPrefix(quoted, `"^[^\x00`), strings.HasPrefix(quoted, `"^[^\\x00-\\x1f\\x7f]`):
		return "the value holds a line break or another control character", `remove it; in YAML, "|-" in place of "|" drops a final line break`
	case strings.HasPrefix(quoted, `"^:?[0-9a-zA-Z`):
		return "the value is not a valid header name", "use letters, digits and hyphens"
	}
	return "the value has the wrong form", "make it match the regular expression " + quoted
}

// describeRange words an interval such as "(0, 100]".
func describeRange(interval string) string {
	low, high, _ := strings.Cut(strings.Trim(interval, "[]()"), ", ")
	lower, upper := "at least ", " and at most "
	if strings.HasPrefix(interval, "(") {
		lower = "greater than "
	}
	if strings.HasSuffix(interval, ")") {
		upper = " and less than "
	}
	return inSeconds(lower + low + upper + high)
}

// inSeconds rewrites Go's durations, such as 1ms, in the only form that configuration takes.
func inSeconds(text string) string {
	words := strings.Fields(text)
	for i, word := range words {
		bare := strings.Trim(word, "[](),")
		if d, err := time.ParseDuration(bare); err == nil && strings.HasSuffix(bare, "s") {
			words[i] = strings.Replace(word, bare, strconv.FormatFloat(d.Seconds(), 'f', -1, 64)+"s", 1)
		}
	}
	return strings.Join(words, " ")
}

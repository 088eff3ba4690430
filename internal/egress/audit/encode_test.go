package audit

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode"
)

// filled sets every field, so that one that AppendTo lacks shows.
func filled(t *testing.T, text string) (line Line) {
	for field, value := range reflect.ValueOf(&line).Elem().Fields() {
		switch target := value.Addr().Interface().(type) {
		case *time.Time:
			*target = time.Unix(1e9, 1200).UTC()
		case *[]string:
			*target = []string{text, "second"}
		case *int:
			*target = 200
		default:
			if value.Kind() != reflect.String {
				t.Fatalf("no sample for %s", field.Name)
			}
			value.SetString(field.Name + text)
		}
	}
	return line
}

func TestALineIsWhatItsTagsSay(t *testing.T) {
	lines := []Line{{}}
	for _, text := range []string{"", "/a b", `"`, `\`, "<", ">", "&", "\n\x1b", "caf\u00e9", "\u2028"} {
		lines = append(lines, filled(t, text))
	}
	for _, line := range lines {
		want, err := json.Marshal(line)
		if got := line.AppendTo(nil); err != nil || string(got) != string(want)+"\n" {
			t.Errorf("got  %swant %s (%v)", got, want, err)
		}
	}
}

func TestALineHoldsNothingThatATerminalObeys(t *testing.T) {
	for _, path := range []string{"\x7f", "\u009b2J", "\u202e", "\U000e0001"} {
		line := Line{Decision: Deny, Path: path}
		text := line.AppendTo(nil)
		if got, ok := Parse(text); !ok || got.Path != path || strings.ContainsFunc(string(text[:len(text)-1]), func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("%q became %q", path, text)
		}
	}
}

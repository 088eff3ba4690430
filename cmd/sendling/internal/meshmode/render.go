package meshmode

import (
	"embed"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"
)

//go:embed *.tmpl
var templates embed.FS

// quote returns a YAML string on one line. YAML has all of Go's escapes.
func quote(text string) string { return strconv.QuoteToASCII(text) }

func (s settings) render(file string) (string, error) {
	parsed, err := template.New(file).Funcs(template.FuncMap{
		"quote":   quote,
		"fields":  strings.Fields,
		"from":    func(origin string) string { return "# " + printable(origin) },
		"seconds": func(d time.Duration) string { return strconv.FormatFloat(d.Seconds(), 'f', -1, 64) + "s" },
		"whole":   func(d time.Duration) int64 { return int64(d / time.Second) },
		"list": func(items []string) string {
			quoted := make([]string, len(items))
			for i, item := range items {
				quoted[i] = quote(item)
			}
			return "[" + strings.Join(quoted, ", ") + "]"
		},
		"tokenCall": func(audience, indent string) tokenCall { return tokenCall{s.Token.Endpoint, audience, indent, s.Mark} },
		"plain": func(all []header) []header {
			return slices.DeleteFunc(slices.Clone(all), func(h header) bool { return !h.Plain })
		},
		"secret": func(all []header) []header {
			return slices.DeleteFunc(slices.Clone(all), func(h header) bool { return h.Plain })
		},
	}).ParseFS(templates, file, "shared.yaml.tmpl")
	if err != nil {
		return "", err
	}
	var text strings.Builder
	if err := parsed.Execute(&text, s); err != nil {
		return "", err
	}
	// An action that stands alone on its line leaves that blank.
	return regexp.MustCompile(`(?m)^ *\n`).ReplaceAllString(text.String(), ""), nil
}

// tokenCall is a source that asks TOKEN_URL for one audience.
type tokenCall struct {
	*tokenEndpoint
	Audience, Indent string
	Mark             uint32
}

// Explain rewrites an error about the bootstrap, so that each line names the variable at fault.
func (p Plan) Explain(err error) error {
	if err == nil {
		return nil
	}
	lines := strings.Split(p.Bootstrap, "\n")
	return errors.New(regexp.MustCompile(`(?m)^--config-yaml:\d+`).ReplaceAllStringFunc(err.Error(), func(place string) string {
		number, _ := strconv.Atoi(place[strings.IndexByte(place, ':')+1:])
		if origin := originOf(lines[:min(number, len(lines))]); origin != "" {
			return origin
		}
		return fmt.Sprintf("line %d of --print-bootstrap", number)
	}))
}

// originOf returns the comment of the last line, or else of the nearest line that encloses it.
func originOf(lines []string) string {
	comment, within := regexp.MustCompile(` # ([^"#]+)$`), math.MaxInt
	for _, line := range slices.Backward(lines) {
		// An item of a list may stand at the depth of its key, and is yet within it.
		depth := 2 * (len(line) - len(strings.TrimLeft(line, " ")))
		if strings.HasPrefix(line[depth/2:], "- ") {
			depth++
		}
		if depth >= within {
			continue
		}
		if found := comment.FindStringSubmatch(line); found != nil {
			return found[1]
		}
		within = depth
	}
	return ""
}

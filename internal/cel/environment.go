package cel

import (
	"regexp"
	"strconv"
	"strings"
	"sync"

	celgo "cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/ext"
)

// environment never changes once it is built, so every expression shares its table of functions.
var environment = sync.OnceValue(func() *celgo.Env {
	text := celgo.StringType
	env, err := celgo.NewEnv(
		ext.Strings(ext.StringsVersion(0)),
		celgo.Function("re.extract", celgo.Overload("re_extract", []*celgo.Type{text, text, text}, text, withGroups(extract))),
		celgo.Function("re.capture", celgo.Overload("re_capture", []*celgo.Type{text, text}, text, withGroups(capture))),
		celgo.Function("re.captureN", celgo.Overload("re_capture_n", []*celgo.Type{text, text}, celgo.MapType(text, text), withGroups(captureAll))),
	)
	if err != nil {
		panic("cel: the fixed declarations conflict: " + err.Error())
	}
	return env
})

// regexFunction is given what the groups matched, their names, and any further arguments.
type regexFunction func(groups, names []string, rest []ref.Val) ref.Val

// withGroups binds a function whose first arguments are a text and a pattern.
func withGroups(f regexFunction) celgo.OverloadOpt {
	return celgo.FunctionBinding(func(args ...ref.Val) ref.Val {
		target, source := string(args[0].(types.String)), string(args[1].(types.String))
		pattern, err := regexp.Compile(source)
		if err != nil {
			return types.NewErr("invalid regular expression")
		}
		if len(args) == 2 {
			// The capturing functions match the whole text.
			if pattern, err = regexp.Compile(`^(?:` + source + `)$`); err != nil {
				return types.NewErr("invalid regular expression")
			}
		}
		groups := pattern.FindStringSubmatch(target)
		if groups == nil {
			return types.NewErr("the regular expression does not match")
		}
		return f(groups, pattern.SubexpNames(), args[2:])
	})
}

// extract fills in \0 to \9 of a template.
func extract(groups, _ []string, rest []ref.Val) ref.Val {
	var filled strings.Builder
	for template := string(rest[0].(types.String)); ; template = template[1:] {
		literal, after, escaped := strings.Cut(template, `\`)
		filled.WriteString(literal)
		switch template = after; {
		case !escaped:
			return types.String(filled.String())
		case strings.HasPrefix(template, `\`):
			filled.WriteByte('\\')
		case template != "" && int(template[0]-'0') < min(len(groups), 10):
			filled.WriteString(groups[template[0]-'0'])
		default:
			return types.NewErr("the template names no group")
		}
	}
}

func capture(groups, _ []string, _ []ref.Val) ref.Val {
	if len(groups) < 2 {
		return types.NewErr("the regular expression has no group")
	}
	return types.String(groups[1])
}

func captureAll(groups, names []string, _ []ref.Val) ref.Val {
	byName := make(map[string]string, len(groups))
	for i := 1; i < len(groups); i++ {
		if names[i] == "" {
			byName[strconv.Itoa(i)] = groups[i]
		} else {
			byName[names[i]] = groups[i]
		}
	}
	return types.NewStringStringMap(types.DefaultTypeAdapter, byName)
}

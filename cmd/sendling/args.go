package main

import (
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// normaliseArgs reads a command line as Envoy does: "--flag value" may be one argument, and
// what follows "--" is the launcher's own. A subcommand's arguments are left as they are.
func normaliseArgs(flags *pflag.FlagSet, args []string) []string {
	// Envoy's image takes the program's name as a first argument, and the manifests written for it pass one.
	if len(args) > 0 && slices.Contains([]string{"envoy", "sendling"}, path.Base(args[0])) {
		args = args[1:]
	}
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		return args
	}
	normal := []string{}
	for i := 0; i < len(args) && args[i] != "--" && args[i] != "--ignore_rest"; i++ {
		name, value, joined := strings.Cut(args[i], " ")
		switch {
		case !takesValue(flags, name):
			normal = append(normal, args[i])
		case joined:
			normal = append(normal, name, value)
		case i+1 < len(args):
			i++
			normal = append(normal, name, args[i])
		default:
			normal = append(normal, name)
		}
	}
	return normal
}

func takesValue(flags *pflag.FlagSet, arg string) bool {
	var flag *pflag.Flag
	if name, long := strings.CutPrefix(arg, "--"); long {
		flag = flags.Lookup(name)
	} else if len(arg) == 2 && arg[0] == '-' {
		flag = flags.ShorthandLookup(arg[1:])
	}
	return flag != nil && flag.NoOptDefVal == ""
}

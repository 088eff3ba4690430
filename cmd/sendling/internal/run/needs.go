package run

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/userpath"
)

// namedSecrets lists the secrets that the file names outside its sources.
func (c *configuration) namedSecrets() (names []string) {
	visit(c.file, func(path []string, msg proto.Message) {
		if len(path) > 0 && path[0] == "secrets" {
			return
		}
		for field, value := range msg.ProtoReflect().Range {
			name := string(field.Name())
			isReference := strings.HasSuffix(name, "secret") ||
				slices.Contains([]string{"bearer", "password", "access_key_id", "secret_access_key", "session_token"}, name)
			if isReference && field.Kind() == protoreflect.StringKind {
				names = append(names, value.String())
			}
		}
	})
	slices.Sort(names)
	return slices.Compact(names)
}

// usedSecrets adds those that they are made from.
func (c *configuration) usedSecrets() []string {
	names := c.namedSecrets()
	for i := 0; i < len(names); i++ {
		visit(c.file.GetSecrets()[names[i]], func(_ []string, msg proto.Message) {
			if source, ok := msg.(*secretsv1.Source); ok && source.GetFrom() != "" && !slices.Contains(names, source.GetFrom()) {
				names = append(names, source.GetFrom())
			}
		})
	}
	return names
}

// checkLocalSources finds the secrets that it is pointless to wait for.
func (c *configuration) checkLocalSources(environ environment) (all error) {
	for _, name := range c.namedSecrets() {
		if source := c.file.GetSecrets()[name]; !source.GetOptional() {
			if err := c.lacks(source, environ); err != nil {
				all = errors.Join(all, fmt.Errorf("the command was not started, for lack of secret %q: %w; provide it, or set optional: true", name, err))
			}
		}
	}
	return all
}

// lacks returns what keeps a source, which has compiled, from ever having a value.
func (c *configuration) lacks(source *secretsv1.Source, environ environment) (err error) {
	switch kind := source.GetKind().(type) {
	case *secretsv1.Source_From:
		return c.lacks(c.file.GetSecrets()[kind.From], environ)
	case *secretsv1.Source_Env:
		if value, _ := environ.lookup(kind.Env); strings.TrimSpace(value) == "" && c.overlay[kind.Env] == "" {
			return fmt.Errorf("$%s is not set", kind.Env)
		}
		return nil
	case *secretsv1.Source_File:
		path := userpath.Resolve(c.directory, kind.File)
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			return err
		}
		text, err := os.ReadFile(path)
		if err == nil && strings.TrimSpace(string(text)) == "" {
			err = fmt.Errorf("%s is empty", path)
		}
		return err
	case *secretsv1.Source_Command:
		_, err = findProgram(kind.Command.GetRun()[0], c.directory)
		return err
	case *secretsv1.Source_FirstOf:
		var reasons []string
		for _, alternative := range kind.FirstOf.GetSources() {
			if err = c.lacks(alternative, environ); err == nil {
				return nil
			}
			reasons = append(reasons, err.Error())
		}
		return errors.New(strings.Join(reasons, ", and "))
	case *secretsv1.Source_IstioCa:
		// A saved certificate can stand in for the token.
		return nil
	}
	var inputs [][]string
	visit(source, func(path []string, msg proto.Message) {
		input, ok := msg.(*secretsv1.Source)
		if !ok || len(path) == 0 || slices.ContainsFunc(inputs, func(outer []string) bool { return len(path) > len(outer) && slices.Equal(path[:len(outer)], outer) }) {
			return
		}
		if inputs = append(inputs, path); !input.GetOptional() && !c.file.GetSecrets()[input.GetFrom()].GetOptional() {
			err = cmp.Or(err, c.lacks(input, environ))
		}
	})
	return err
}

// visit calls see for msg and each message within it, with the fields and map keys that lead there.
func visit(msg proto.Message, see func(path []string, msg proto.Message)) {
	var descend func(path []string, m protoreflect.Message)
	descend = func(path []string, m protoreflect.Message) {
		see(path, m.Interface())
		for field, value := range m.Range {
			below := append(slices.Clip(path), string(field.Name()))
			switch {
			case field.IsMap() && field.MapValue().Message() != nil:
				for key, entry := range value.Map().Range {
					descend(append(slices.Clip(below), key.String()), entry.Message())
				}
			case field.IsMap() || field.Message() == nil:
			case field.IsList():
				for i := range value.List().Len() {
					descend(below, value.List().Get(i).Message())
				}
			default:
				descend(below, value.Message())
			}
		}
	}
	descend(nil, msg.ProtoReflect())
}

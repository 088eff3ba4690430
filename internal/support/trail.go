package support

import (
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
)

// trail is the way from the root to where the walk stands. It becomes a path only when
// there is something to report, which for most fields is never.
type trail struct {
	root  compile.Scope
	steps []step
}

// step enters a field and, if that is a list or a map, perhaps one of its elements.
type step struct {
	field     protoreflect.FieldDescriptor
	inElement bool
	index     int
	key       string
}

func (t *trail) enter(field protoreflect.FieldDescriptor) {
	t.steps = append(t.steps, step{field: field})
}

func (t *trail) leave() { t.steps = t.steps[:len(t.steps)-1] }

// moveTo goes to an element of the field that was entered last.
func (t *trail) moveTo(index int, key string) {
	last := &t.steps[len(t.steps)-1]
	last.inElement, last.index, last.key = true, index, key
}

func (t *trail) here() compile.Scope {
	s := t.root
	for _, step := range t.steps {
		s = s.Field(string(step.field.Name()))
		switch {
		case !step.inElement:
		case step.field.IsMap():
			s = s.Key(step.key)
		default:
			s = s.Index(step.index)
		}
	}
	return s
}

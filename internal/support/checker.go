package support

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
)

// Checker judges messages by a set of tables. It is safe for concurrent use.
type Checker struct {
	// UnknownFields must be set before the first Check.
	UnknownFields UnknownFieldPolicy

	tables map[protoreflect.FullName]Table
	// typeNames is sorted.
	typeNames []string
}

// NewChecker returns an error if a type has two tables, or a table names a field or an
// enum value that its message lacks.
func NewChecker(tables ...[]Table) (*Checker, error) {
	c := &Checker{tables: make(map[protoreflect.FullName]Table)}
	var errs []error
	for _, table := range slices.Concat(tables...) {
		name := table.message.FullName()
		if _, taken := c.tables[name]; taken {
			errs = append(errs, fmt.Errorf("%s has two tables", name))
		}
		c.tables[name], c.typeNames = table, append(c.typeNames, string(name))
		errs = append(errs, table.verify()...)
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	slices.Sort(c.typeNames)
	return c, nil
}

// Check reports, below s, every field of msg that is set and not honoured, and every
// value that breaks a rule of its .proto file.
func (c *Checker) Check(s compile.Scope, msg proto.Message) {
	const usualDepth = 8
	w := walk{
		Checker: c,
		trail:   trail{root: s, steps: make([]step, 0, usualDepth)},
		pending: make([]setField, 0, usualDepth),
		failed:  make(map[compile.Path]bool),
		noted:   make(map[remark]int),
		nearest: make(map[protoreflect.FullName]string),
	}
	w.checkRoot(position{}, msg.ProtoReflect())
}

func (t Table) verify() (errs []error) {
	for _, name := range slices.Sorted(maps.Keys(t.fields)) {
		field := t.message.Fields().ByName(name)
		if field == nil {
			errs = append(errs, fmt.Errorf("%s has no field %s", t.message.FullName(), name))
			continue
		}
		for _, value := range t.fields[name].values {
			if field.Enum() == nil || field.Enum().Values().ByName(protoreflect.Name(value)) == nil {
				errs = append(errs, fmt.Errorf("%s has no enum value %s", field.FullName(), value))
			}
		}
	}
	return errs
}

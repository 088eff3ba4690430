package support

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
)

// Checker judges messages by a set of tables. It is safe for concurrent use.
type Checker struct {
	// UnknownFields must be set before the first Check.
	UnknownFields UnknownFieldPolicy

	tables map[protoreflect.FullName]*lazyTable
	// typeNames is sorted.
	typeNames []string
	// walks are reused, since one update may bring thousands of small resources.
	walks sync.Pool
}

type lazyTable struct {
	table    Table
	indexing sync.Once
}

// NewChecker returns an error if a type has two tables, or a table names a field or an
// enum value that its message lacks.
func NewChecker(tables ...[]Table) (*Checker, error) {
	c, err := NewLazyChecker(tables...)
	if err = errors.Join(err, c.Verify()); err != nil {
		return nil, err
	}
	return c, nil
}

// NewLazyChecker is [NewChecker] without [Checker.Verify], which reads every descriptor and so is
// left to a test. With an error, which is about a type that has two tables, the first counts.
func NewLazyChecker(tables ...[]Table) (*Checker, error) {
	all := slices.Concat(tables...)
	c := &Checker{tables: make(map[protoreflect.FullName]*lazyTable, len(all)), typeNames: make([]string, 0, len(all))}
	var errs []error
	for _, table := range all {
		name := table.message.FullName()
		if _, taken := c.tables[name]; taken {
			errs = append(errs, fmt.Errorf("%s has two tables", name))
			continue
		}
		c.tables[name], c.typeNames = &lazyTable{table: table}, append(c.typeNames, string(name))
	}
	slices.Sort(c.typeNames)
	return c, errors.Join(errs...)
}

// Verify returns an error if a table names a field or an enum value that its message lacks.
func (c *Checker) Verify() error {
	var errs []error
	for _, name := range c.typeNames {
		table, _ := c.table(protoreflect.FullName(name))
		errs = append(errs, table.verify()...)
	}
	return errors.Join(errs...)
}

func (c *Checker) table(name protoreflect.FullName) (Table, bool) {
	lazy, ok := c.tables[name]
	if !ok {
		return Table{}, false
	}
	lazy.indexing.Do(func() { lazy.table = lazy.table.indexed() })
	return lazy.table, true
}

// Check reports, below s, every field of msg that is set and not honoured, and every
// value that breaks a rule of its .proto file.
func (c *Checker) Check(s compile.Scope, msg proto.Message) {
	w, ok := c.walks.Get().(*walk)
	if !ok {
		w = &walk{
			Checker: c,
			failed:  make(map[compile.Path]bool),
			noted:   make(map[remark]int),
			nearest: make(map[protoreflect.FullName]string),
		}
	}
	w.root = s
	w.checkRoot(position{}, msg.ProtoReflect())
	w.forget()
	c.walks.Put(w)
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

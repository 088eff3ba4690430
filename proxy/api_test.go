package proxy

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// TestPublicAPI pins all that another module can import. It reads the source, so it builds nothing.
func TestPublicAPI(t *testing.T) {
	t.Parallel()
	const pinned = "testdata/api.txt"
	current := publicAPI(t, "..")
	text, err := os.ReadFile(pinned)
	if err != nil {
		t.Fatal(err)
	}
	promised := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range promised {
		if !slices.Contains(current, line) {
			t.Errorf("removing or changing this breaks the programs that use it; put it back:\n\t%s", line)
		}
	}
	if *update && !t.Failed() {
		if err := os.WriteFile(pinned, []byte(strings.Join(current, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	for _, line := range current {
		if !slices.Contains(promised, line) {
			t.Errorf("this is newly public, and would stay for good; unexport it, or run go test ./proxy -run TestPublicAPI -update:\n\t%s", line)
		}
	}
}

// publicAPI returns a line for each exported name of every package that is not internal.
func publicAPI(t *testing.T, root string) (lines []string) {
	err := fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		switch base := path.Base(name); {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (base == "internal" || base == "testdata" || base[0] == '.'):
			return fs.SkipDir
		case path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(root, name), nil, parser.ParseComments|parser.SkipObjectResolution)
		if err == nil && file.Name.Name != "main" {
			source := apiFile{t: t, file: file, folder: path.Dir(name)}
			source.read()
			lines = append(lines, source.lines...)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(lines)
	return slices.Compact(lines)
}

type apiFile struct {
	t      *testing.T
	file   *ast.File
	folder string
	lines  []string
}

var qualifier = regexp.MustCompile(`\w+\.[A-Z]`)

// add spells out each package's path, since the name that a file imports it by may change.
func (f *apiFile) add(format string, args ...any) {
	line := f.folder + ": " + qualifier.ReplaceAllStringFunc(fmt.Sprintf(format, args...), func(text string) string {
		name, initial, _ := strings.Cut(text, ".")
		for _, spec := range f.file.Imports {
			from := strings.Trim(spec.Path.Value, `"`)
			if spec.Name == nil && path.Base(from) == name || spec.Name != nil && spec.Name.Name == name {
				return from + "." + initial
			}
		}
		return text
	})
	if strings.Contains(line, "/internal/") {
		f.t.Errorf("users cannot name an internal type:\n\t%s", line)
	}
	f.lines = append(f.lines, line)
}

func (f *apiFile) wantDoc(name *ast.Ident, docs ...*ast.CommentGroup) {
	if !ast.IsGenerated(f.file) && !slices.ContainsFunc(docs, func(doc *ast.CommentGroup) bool { return doc != nil }) {
		f.t.Errorf("%s: %s has no doc comment", f.folder, name)
	}
}

func (f *apiFile) read() {
	f.add("package %s", f.file.Name)
	for _, decl := range f.file.Decls {
		switch decl := decl.(type) {
		case *ast.FuncDecl:
			// A message's methods follow from its fields.
			if decl.Name.IsExported() && !ast.IsGenerated(f.file) {
				f.readFunc(decl)
			}
		case *ast.GenDecl:
			for _, spec := range decl.Specs {
				switch spec := spec.(type) {
				case *ast.TypeSpec:
					f.readType(decl, spec)
				case *ast.ValueSpec:
					f.readValues(decl, spec)
				}
			}
		}
	}
}

func (f *apiFile) readFunc(decl *ast.FuncDecl) {
	name := decl.Name.Name
	if decl.Recv != nil {
		receiver := types.ExprString(decl.Recv.List[0].Type)
		if !ast.IsExported(strings.TrimPrefix(receiver, "*")) {
			return
		}
		name = "(" + receiver + ") " + name
	}
	if decl.Name.Name != "Error" {
		f.wantDoc(decl.Name, decl.Doc)
	}
	f.add("func %s%s", name, strings.TrimPrefix(typeText(decl.Type), "func"))
}

var fieldNumber = regexp.MustCompile(`protobuf:"\w+,(\d+),\w+,(?:packed,)?name=(\w+)`)

func (f *apiFile) readType(decl *ast.GenDecl, spec *ast.TypeSpec) {
	if !spec.Name.IsExported() {
		return
	}
	f.wantDoc(spec.Name, decl.Doc, spec.Doc)
	structure, ok := spec.Type.(*ast.StructType)
	if !ok {
		f.add("type %s %s", spec.Name, typeText(spec.Type))
		return
	}
	f.add("type %s struct", spec.Name)
	for _, field := range structure.Fields.List {
		text := typeText(field.Type)
		if field.Tag != nil {
			if found := fieldNumber.FindStringSubmatch(field.Tag.Value); found != nil {
				text += fmt.Sprintf(" (%s = %s)", found[2], found[1])
			}
		}
		if field.Names == nil && (ast.IsExported(strings.TrimPrefix(text, "*")) || strings.Contains(text, ".")) {
			f.add("type %s embeds %s", spec.Name, text)
		}
		for _, name := range field.Names {
			if name.IsExported() {
				f.add("field %s.%s %s", spec.Name, name, text)
			}
		}
	}
}

func (f *apiFile) readValues(decl *ast.GenDecl, spec *ast.ValueSpec) {
	for i, name := range spec.Names {
		if !name.IsExported() {
			continue
		}
		f.wantDoc(name, decl.Doc, spec.Doc)
		text := name.Name
		if spec.Type != nil {
			text += " " + typeText(spec.Type)
		}
		if decl.Tok == token.CONST && i < len(spec.Values) {
			text += " = " + types.ExprString(spec.Values[i])
		}
		f.add("%s %s", decl.Tok, text)
	}
}

// typeText leaves out the names of parameters and results, which may change.
func typeText(expr ast.Expr) string {
	ast.Inspect(expr, func(node ast.Node) bool {
		if function, ok := node.(*ast.FuncType); ok {
			function.Params, function.Results = unnamed(function.Params), unnamed(function.Results)
		}
		return true
	})
	return types.ExprString(expr)
}

func unnamed(list *ast.FieldList) *ast.FieldList {
	if list == nil {
		return nil
	}
	bare := new(ast.FieldList)
	for _, field := range list.List {
		for range max(len(field.Names), 1) {
			bare.List = append(bare.List, &ast.Field{Type: field.Type})
		}
	}
	return bare
}

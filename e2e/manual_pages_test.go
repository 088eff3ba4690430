package e2e

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"sync"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	markdown "github.com/yuin/goldmark/extension"
	tableast "github.com/yuin/goldmark/extension/ast"
	"github.com/yuin/goldmark/text"
)

var checkout = os.DirFS("..")

// manualPage is what the tests need of one Markdown file.
type manualPage struct {
	anchors map[string]bool
	links   []string
	blocks  []manualBlock
	// messages holds the code spans in the first cells of tables whose first column is "Message".
	messages []string
}

// manualBlock is a block of code.
type manualBlock struct {
	page, anchor, language, text string
	line                         int
}

func (b manualBlock) section() string { return b.page + "#" + b.anchor }

// readManual returns the README and all of docs, by their paths in the checkout.
var readManual = sync.OnceValues(func() (map[string]*manualPage, error) {
	pages := make(map[string]*manualPage)
	read := func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".md" {
			return err
		}
		source, err := fs.ReadFile(checkout, name)
		pages[name] = parseManualPage(name, source)
		return err
	}
	if err := read("README.md", nil, nil); err != nil {
		return nil, err
	}
	return pages, fs.WalkDir(checkout, "docs", read)
})

func parseManualPage(name string, source []byte) *manualPage {
	page, anchor := &manualPage{anchors: make(map[string]bool)}, ""
	addBlock := func(node ast.Node, language string) {
		block := manualBlock{page: name, anchor: anchor, language: language, text: string(node.Lines().Value(source))}
		if node.Lines().Len() > 0 {
			block.line = bytes.Count(source[:node.Lines().At(0).Start], []byte("\n"))
		}
		page.blocks = append(page.blocks, block)
	}
	root := goldmark.New(goldmark.WithExtensions(markdown.Table)).Parser().Parse(text.NewReader(source))
	_ = ast.Walk(root, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Heading:
			anchor = page.addAnchor(markdownText(node, source))
		case *ast.Link:
			page.links = append(page.links, string(node.Destination))
		case *ast.Image:
			page.links = append(page.links, string(node.Destination))
		case *ast.FencedCodeBlock:
			addBlock(node, string(node.Language(source)))
		case *ast.CodeBlock:
			addBlock(node, "")
		case *ast.CodeSpan:
			cell, inTable := node.Parent().(*tableast.TableCell)
			if inTable && cell.PreviousSibling() == nil && markdownText(cell.Parent().Parent().FirstChild().FirstChild(), source) == "Message" {
				page.messages = append(page.messages, markdownText(node, source))
			}
		}
		return ast.WalkContinue, nil
	})
	return page
}

var notInAnAnchor = regexp.MustCompile(`[^\pL\pN _-]`)

// addAnchor names a heading as GitHub does.
func (p *manualPage) addAnchor(heading string) string {
	plain := strings.ReplaceAll(notInAnAnchor.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	anchor := plain
	for i := 1; p.anchors[anchor]; i++ {
		anchor = fmt.Sprint(plain, "-", i)
	}
	p.anchors[anchor] = true
	return anchor
}

func markdownText(node ast.Node, source []byte) (plain string) {
	if leaf, ok := node.(*ast.Text); ok {
		return string(leaf.Value(source))
	}
	for child := node.FirstChild(); child != nil; child = child.NextSibling() {
		plain += markdownText(child, source)
	}
	return plain
}

// readGoFiles joins the files that keep accepts, below a folder of the checkout.
func readGoFiles(folder string, keep func(name string) bool) (string, error) {
	var all strings.Builder
	err := fs.WalkDir(checkout, folder, func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && entry.Name() == ".git":
			return fs.SkipDir
		case path.Ext(name) != ".go" || !keep(name):
			return nil
		}
		source, err := fs.ReadFile(checkout, name)
		all.Write(source)
		return err
	})
	return all.String(), err
}

func isTestFile(name string) bool { return strings.HasSuffix(name, "_test.go") }

var readProductCode = sync.OnceValues(func() (string, error) {
	return readGoFiles(".", func(name string) bool { return !isTestFile(name) })
})

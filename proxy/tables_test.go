package proxy

import (
	"bytes"
	"flag"
	"os"
	"testing"

	"github.com/sendling/sendling/internal/filters"
)

var update = flag.Bool("update", false, "rewrite the generated part of docs/compatibility.md, and add to testdata/api.txt")

func TestTablesNameOnlyWhatExists(t *testing.T) {
	checker, err := newChecker(filters.Registry())
	if err != nil {
		t.Fatal(err)
	}
	if err := checker.Verify(); err != nil {
		t.Error(err)
	}
}

func TestCompatibilityPage(t *testing.T) {
	const page, marker = "../docs/compatibility.md", "<!-- `make generate` writes everything below from the tables in the code. -->\n\n"
	current, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	checker, err := newChecker(filters.Registry())
	if err != nil {
		t.Fatal(err)
	}
	handwritten, _, _ := bytes.Cut(current, []byte(marker))
	want := bytes.NewBufferString(string(handwritten) + marker)
	if err := checker.WriteMarkdown(want); err != nil {
		t.Fatal(err)
	}
	if *update {
		if err := os.WriteFile(page, want.Bytes(), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if !bytes.Equal(current, want.Bytes()) {
		t.Error("docs/compatibility.md is stale; run: go test ./proxy -run TestCompatibilityPage -update")
	}
}

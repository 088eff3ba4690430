package document

import (
	"hash/maphash"

	"github.com/sendling/sendling/internal/compile"
)

// lineTable has the line of each position. It lasts as long as its proxy, so it keeps a hash in
// place of each path: those of a large file would take several times the file's size.
type lineTable struct {
	seed  maphash.Seed
	lines map[uint64]int
}

func newLineTable() lineTable { return lineTable{maphash.MakeSeed(), make(map[uint64]int)} }

func (t lineTable) set(path compile.Path, line int) {
	t.lines[maphash.String(t.seed, string(path))] = line
}

func (t lineTable) get(path compile.Path) (line int, ok bool) {
	line, ok = t.lines[maphash.String(t.seed, string(path))]
	return line, ok
}

package run

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/shortfile"
)

// kind is a sort of thing that a source relies on.
type kind int

const (
	secretVariable kind = iota
	// publicVariable holds an address, a certificate or a setting. It is masked by its name alone.
	publicVariable
	secretFile
	publicFile
	program
	socket
	// server hands out a secret to whoever can reach it.
	server
)

// item is one thing that the proxy relies on.
type item struct {
	// owner is the secret's name or, if named is false, the field that gives a file.
	owner string
	named bool
	kind  kind
	// where is a variable's name, an absolute path, or a server's description.
	where string
	// isValue is true if the thing holds the owner's value, not something that it is made from.
	isValue bool
}

// inventory is all that a short file makes the proxy read, run or ask.
type inventory struct {
	items []item
	// placeholders holds the texts that entries give for their secrets.
	placeholders map[string]string
}

func (v *inventory) of(kinds ...kind) []item {
	return slices.DeleteFunc(slices.Clone(v.items), func(i item) bool { return !slices.Contains(kinds, i.kind) })
}

func (v *inventory) places(kinds ...kind) (places []string) {
	for _, i := range v.of(kinds...) {
		places = append(places, i.where)
	}
	return places
}

func takeInventory(file *egressv1.File, directory string, environ environment) *inventory {
	v := &inventory{placeholders: make(map[string]string)}
	// public holds the sources that give certificates alone. A message is visited before its fields.
	public := make(map[*secretsv1.Source]bool)
	visit(file, func(path []string, msg proto.Message) {
		f := finder{inventory: v, item: item{owner: strings.Join(path, ".")}, directory: directory, environ: environ}
		if len(path) < 2 || path[0] != "secrets" {
			f.inFile(msg)
			return
		}
		f.owner, f.named = path[1], true
		f.isValue = !slices.ContainsFunc(path[2:], func(field string) bool { return field != "first_of" && field != "sources" })
		if certificates := certificatesOf(msg); certificates != nil {
			public[certificates] = true
		}
		if source, ok := msg.(*secretsv1.Source); ok {
			f.inSource(source, public[source])
		} else {
			f.inSettings(msg)
		}
	})
	v.passPlaceholdersOn(file.GetSecrets())
	slices.SortStableFunc(v.items, func(a, b item) int {
		return cmp.Or(cmp.Compare(a.owner, b.owner), cmp.Compare(a.kind, b.kind), cmp.Compare(a.where, b.where))
	})
	v.items = slices.Compact(v.items)
	return v
}

// passPlaceholdersOn gives a secret the placeholder that an entry swaps for another name of it.
func (v *inventory) passPlaceholdersOn(secrets map[string]*secretsv1.Source) {
	for _, name := range slices.Sorted(maps.Keys(v.placeholders)) {
		text := cmp.Or(v.placeholders[name], shortfile.Placeholder(name))
		for origin := secrets[name].GetFrom(); origin != ""; origin = secrets[origin].GetFrom() {
			if _, taken := v.placeholders[origin]; taken {
				break
			}
			v.placeholders[origin] = text
		}
	}
}

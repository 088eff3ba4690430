package shortfile

import (
	"path"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// EntryPath is a path that [Compiled.Origin] leads to the entry that a GateRoute names.
func EntryPath(entry string) compile.Path { return compile.Path("entries").Key(entry) }

// RulePath is [EntryPath] for the rule behind one of the entry's policies.
func RulePath(entry, policy string) compile.Path { return EntryPath(entry).Field("rules").Key(policy) }

func (c *compiler) noteEntries(upstreams []*upstream) {
	for _, u := range upstreams {
		c.note(EntryPath(u.name()), u.at)
		for i, rule := range u.GetAllow() {
			c.note(RulePath(u.name(), strings.Join(strings.Fields(rule), " ")), u.at.Field("allow").Index(i))
		}
	}
}

// ClusterTitle returns what the file's author knows a cluster as, which for one of an entry's
// several is the entry. It is empty for a cluster that leads only back into the proxy.
func ClusterTitle(cluster string) string {
	entry, ok := strings.CutPrefix(cluster, "upstream/")
	switch {
	case cluster == interceptName:
		return ""
	case !ok:
		// That of an SDS server ends in a digest.
		return path.Dir(cluster)
	}
	entry, _, _ = strings.Cut(entry, "/as/")
	return strings.TrimSuffix(strings.TrimSuffix(entry, "/plain"), "/upgrade")
}

// SecretFile returns the file that a secret stands for, if the compiler made its name up.
func SecretFile(name string) (file string, ok bool) {
	if pair, isPair := strings.CutPrefix(name, "cert:"); isPair {
		file, _, ok = strings.Cut(pair, "+")
		return file, ok
	}
	return strings.CutPrefix(name, "ca:")
}

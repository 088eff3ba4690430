// Package grant says which callers may have which secrets.
package grant

import (
	"fmt"
	"slices"
	"strings"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source/kubernetes"
	"github.com/sendling/sendling/internal/support/spelling"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// Known is what the rest of the configuration offers to grants.
type Known struct {
	Secrets    []string
	Verifier   *identity.Verifier
	UnixSocket bool
	// Namespace is that of a kubernetes:// name that gives none. It is empty if no objects are served.
	Namespace string
}

// List is some grants. An empty one allows nothing.
type List []*grant

type grant struct {
	position int
	callers  []condition
	secrets  map[string]bool
	// objects match the canonical names of Kubernetes objects.
	objects []pattern
}

// Compile compiles the list at s.
func Compile(s compile.Scope, cfgs []*sdsv1.Grant, known Known) (list List) {
	for i, cfg := range cfgs {
		s := s.Index(i)
		g := &grant{position: i, callers: compileCallers(s.Field("to"), cfg.GetTo(), known), secrets: make(map[string]bool)}
		if len(cfg.GetSecrets()) == 0 {
			s.Field("secrets").Warn("it grants nothing")
		}
		for j, name := range cfg.GetSecrets() {
			g.add(s.Field("secrets").Index(j), name, known)
		}
		list = append(list, g)
	}
	return list
}

func (g *grant) add(s compile.Scope, name string, known Known) {
	wanted, found := compilePattern(s, name), false
	for _, secret := range known.Secrets {
		if wanted.MatchString(secret) {
			g.secrets[secret], found = true, true
		}
	}
	isObject := strings.HasPrefix(name, "kubernetes://") || strings.HasPrefix(name, "configmap://")
	switch {
	case slices.Contains(known.Secrets, name):
		// Its name may look like an object's, which is another secret.
	case isObject && known.Namespace != "":
		g.addObjects(s, name, known.Namespace)
	case found || name == "":
	case isObject:
		s.Fail("Kubernetes objects are served only with a kubernetes section", "add kubernetes: {}")
	case strings.Contains(name, "*"):
		s.Warn("the pattern matches no secret")
	default:
		s.Failf(suggest(name, known.Secrets, "define it under secrets, or remove it here"), "no secret is named %q", name)
	}
}

func (g *grant) addObjects(s compile.Scope, name, namespace string) {
	// A pattern is judged by one of the names that it matches.
	sample, ok := kubernetes.ParseName(strings.ReplaceAll(name, "*", "x"))
	if !ok {
		s.Fail("no Kubernetes object has such a name", "write kubernetes://[NAMESPACE/]NAME[-cacert] or configmap://NAMESPACE/NAME")
		return
	}
	if sample.ConfigMap && !strings.HasSuffix(sample.Object, "-cacert") {
		name = strings.TrimSuffix(name, "-cacert")
	} else if sample.Namespace == "" {
		name = strings.Replace(name, "://", "://"+namespace+"/", 1)
	}
	g.objects = append(g.objects, compilePattern(s, name))
}

func suggest(name string, names []string, otherwise string) string {
	if near, ok := spelling.Nearest(name, names); ok {
		return fmt.Sprintf("did you mean %q?", near)
	}
	return otherwise
}

// To returns the grants that are made to a caller.
func (l List) To(id *identity.Identity) (own List) {
	for _, g := range l {
		if !slices.ContainsFunc(g.callers, func(holds condition) bool { return !holds(id) }) {
			own = append(own, g)
		}
	}
	return own
}

// Covers returns the position in the file of the first grant of a secret, or of an object by its canonical name.
func (l List) Covers(name string, isObject bool) (position int, ok bool) {
	for _, g := range l {
		if !isObject && g.secrets[name] || isObject && slices.ContainsFunc(g.objects, func(p pattern) bool { return p.MatchString(name) }) {
			return g.position, true
		}
	}
	return 0, false
}

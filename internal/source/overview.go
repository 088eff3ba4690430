package source

import (
	"strings"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/secret"
)

// Overview lists the named sources.
func (set *Set) Overview() (list []secret.Overview) {
	nouns := map[Kind]string{Text: "token", Certificate: "certificate", Bundle: "CA bundle"}
	for _, name := range set.Names() {
		feed := set.Lookup(name)
		status := feed.Status()
		o := secret.Overview{
			Name: name, Kind: nouns[feed.Kind()], Source: Describe(set.configs[name]),
			Held: status.Held, Pending: status.Pending, Since: status.Since, Expires: status.Expires,
		}
		if value, ok := feed.Load(); ok && feed.Kind() == Bundle {
			o.Expires = secret.LastExpiry(value.Roots())
		}
		if status.Err != nil {
			o.Problem = status.Err.Error()
		}
		list = append(list, o)
	}
	return list
}

// Describe says where a source's value comes from. It leaves out URLs and arguments, which may hold a secret.
func Describe(cfg *secretsv1.Source) string {
	switch kind := cfg.GetKind().(type) {
	case nil:
		return ""
	case *secretsv1.Source_File:
		return "file " + kind.File
	case *secretsv1.Source_Env:
		return "variable " + kind.Env
	case *secretsv1.Source_From:
		return "secret " + kind.From
	case *secretsv1.Source_CaBundle:
		return Describe(kind.CaBundle)
	case *secretsv1.Source_Certificate:
		return Describe(kind.Certificate.GetCert())
	case *secretsv1.Source_GeneratedCa:
		return "made in memory"
	case *secretsv1.Source_FirstOf:
		var each []string
		for _, alternative := range kind.FirstOf.GetSources() {
			each = append(each, Describe(alternative))
		}
		return strings.Join(each, ", else ")
	}
	msg := cfg.ProtoReflect()
	return string(msg.WhichOneof(msg.Descriptor().Oneofs().ByName("kind")).Name())
}

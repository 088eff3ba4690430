// Package shortfile compiles the short file to an Envoy bootstrap.
//
// It judges what only the short file can get wrong. The rest is left to the bootstrap's own
// compilers, and [Compiled.Origin] leads their problems back to the file.
package shortfile

import (
	"cmp"
	"slices"
	"strings"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/compile"
)

// ProxyListener is the name of the listener that takes CONNECT and absolute-form requests.
const ProxyListener = "proxy"

// Compiled is a bootstrap that remembers where in a short file its parts came from.
type Compiled struct {
	Bootstrap *bootstrapv3.Bootstrap
	origins   []origin
}

// origin says that a part of the bootstrap was made from a field of the file.
type origin struct {
	part, field compile.Path
	// verbatim is true if the two have the same fields below them.
	verbatim bool
}

// Origin returns the field of the file that is behind a field of the bootstrap.
func (c *Compiled) Origin(path compile.Path) compile.Path {
	var nearest origin
	for _, o := range c.origins {
		if path.Within(o.part) && len(o.part) > len(nearest.part) {
			nearest = o
		}
	}
	if nearest.verbatim {
		return nearest.field + path[len(nearest.part):]
	}
	return nearest.field
}

type compiler struct {
	Compiled
	// directory is where relative paths start.
	directory string
	// parent is the file's own parent proxy, or nil.
	parent  *parentv1.Proxy
	file    *egressv1.File
	static  *bootstrapv3.Bootstrap_StaticResources
	secrets secrets
	audit   string
}

// Compile reports the file's problems at s, its root. The result is then of use only for finding more.
func Compile(s compile.Scope, file *egressv1.File, directory string) *Compiled {
	c := &compiler{directory: directory, file: file, static: new(bootstrapv3.Bootstrap_StaticResources)}
	// An SDS server wants a node, which a reload could not add.
	c.Bootstrap = &bootstrapv3.Bootstrap{Node: &corev3.Node{Id: "sendling", Cluster: "sendling"}, StaticResources: c.static}
	c.defineSecrets(s.Field("secrets"))
	c.parent, c.audit = c.compileParent(s.Field("proxy"), file.GetProxy()), c.compileAudit(s.Field("audit"))

	upstreams := c.compileUpstreams(s.Field("upstreams"))
	if c.parent != nil && !slices.ContainsFunc(upstreams, (*upstream).takesFilesParent) {
		s.Field("proxy").Warn("no entry uses it, since each has a way of its own")
	}
	// The most specific entry that fits a request is the one that it gets.
	slices.SortStableFunc(upstreams, func(a, b *upstream) int {
		return cmp.Or(a.pattern.compare(b.pattern), cmp.Compare(min(len(b.GetCallers()), 1), min(len(a.GetCallers()), 1)))
	})
	c.noteEntries(upstreams)
	c.addProxyListener(s, upstreams)
	c.addInterception(s.Field("intercept"), upstreams)
	for _, u := range upstreams {
		c.addLocalPort(u, upstreams)
	}
	if address := file.GetAdmin(); address != "" {
		c.note("admin", s.Field("admin"))
		c.Bootstrap.Admin = &bootstrapv3.Admin{Address: c.bindAddress(s.Field("admin"), address, false)}
		warnOfWaysTo(s.Field("admin"), c.Bootstrap.Admin.GetAddress(), upstreams)
	}
	c.Bootstrap.BootstrapExtensions = []*corev3.TypedExtensionConfig{extension("sendling.secrets", c.secrets.sources)}
	// So that a reload can tell what is unchanged.
	compile.Canonicalise(c.Bootstrap)
	return &c.Compiled
}

// note records that a part of the bootstrap comes from the field at s.
func (c *compiler) note(part compile.Path, s compile.Scope) {
	c.origins = append(c.origins, origin{part: part, field: s.Path()})
}

func (c *compiler) noteVerbatim(part compile.Path, s compile.Scope) {
	c.origins = append(c.origins, origin{part: part, field: s.Path(), verbatim: true})
}

// RefuseBlanks refuses fields that were written with nothing in them, as by a template that
// lacked a value. Taking them for absent would lift a limit, or leave out a credential.
func RefuseBlanks(s compile.Scope, file *egressv1.File, written func(compile.Path) bool) {
	check := func(s compile.Scope, msg proto.Message, fields ...string) {
		reflected := msg.ProtoReflect()
		for _, name := range fields {
			if written(s.Field(name).Path()) && !reflected.Has(reflected.Descriptor().Fields().ByTextName(name)) {
				s.Field(name).Fail("it is empty", "fill it in, or remove it to get the default")
			}
		}
	}
	check(s, file, "callers", "tls", "client_ca", "proxy")
	check(s.Field("intercept"), file.GetIntercept(), "ca")
	check(s.Field("proxy"), file.GetProxy(), "password")
	for name, caller := range file.GetCallers() {
		check(s.Field("callers").Key(name).Field("jwt"), caller.GetJwt(), "subject", "claims", "jwks_url", "jwks_secret", "ca_secret")
	}
	for i, u := range file.GetUpstreams() {
		at := s.Field("upstreams").Index(i)
		check(at, u, "allow", "callers", "bearer", "basic", "header", "query", "placeholder", "aws", "client_cert", "ca", "ca_secret", "hbone", "proxy")
		check(at.Field("aws"), u.GetAws(), "session_token")
		check(at.Field("hbone"), u.GetHbone(), "peer", "bearer")
		check(at.Field("proxy"), u.GetProxy(), "password")
	}
}

func extension(name string, cfg proto.Message) *corev3.TypedExtensionConfig {
	return &corev3.TypedExtensionConfig{Name: name, TypedConfig: compile.Pack(cfg)}
}

// Recognises reports whether a document with these top-level keys is a short file.
func Recognises(keys []string) bool {
	short, envoy := new(egressv1.File).ProtoReflect().Descriptor().Fields(), new(bootstrapv3.Bootstrap).ProtoReflect().Descriptor().Fields()
	var votes int
	for _, key := range keys {
		if short.ByTextName(key) != nil || short.ByJSONName(key) != nil || strings.EqualFold(key, "upstream") {
			votes++
		}
		if envoy.ByTextName(key) != nil || envoy.ByJSONName(key) != nil {
			votes--
		}
	}
	return votes > 0
}

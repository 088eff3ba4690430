package tokenserver

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/kubernetes"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/catalog"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
	"github.com/sendling/sendling/internal/tokenserver/grant"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

const defaultMaxStreams = 20_000

// generation is one compiled configuration.
type generation struct {
	file      *File
	resource  *compile.Resource
	set       *source.Set
	policy    *access.Policy
	endpoints []endpoint.Endpoint
	// certificates are the listeners' own.
	certificates map[endpoint.Endpoint]*source.Feed
	// feeds holds every source that the server reads itself, by what it is to the user.
	feeds map[string]feed
}

type feed struct {
	*source.Feed
	optional bool
}

// compileFile starts nothing. previous is nil for the first.
func compileFile(f *File, pool *source.Pool, env compile.Env, previous *generation) (*generation, error) {
	checker, err := newChecker()
	if err != nil {
		return nil, err
	}
	g := &generation{
		file: f, resource: compile.NewResource(env, ""), certificates: make(map[endpoint.Endpoint]*source.Feed), feeds: make(map[string]feed),
		policy: &access.Policy{
			MaxCallers: int64(cmp.Or(f.config.GetMaxStreams(), defaultMaxStreams)),
			Verifier:   &identity.Verifier{ClientCAs: make(map[string]*identity.ClientCA), Providers: make(map[string]*identity.Provider)},
		},
	}
	s, cfg := g.resource.Scope(), f.config
	checker.Check(s, cfg)
	g.set = pool.Compile(s.Field("secrets"), cfg.GetSecrets(), filepath.Dir(f.path))
	for _, name := range g.set.Names() {
		if strings.Contains(name, "*") {
			s.Field("secrets").Key(name).Fail("a name cannot have a *, since a grant would read it as a pattern", "rename it")
		}
		g.feeds["secret "+name] = feed{g.set.Lookup(name), g.set.Optional(name)}
	}
	g.compileListeners(s, cfg)
	g.compileProviders(s.Field("jwt_providers"), cfg.GetJwtProviders(), previous)
	objects := g.compileKubernetes(s.Field("kubernetes"), cfg.GetKubernetes())
	g.policy.Verifier.BearerRules = g.bearerRules(previous)
	g.policy.Catalog = catalog.New(env, g.set, objects)
	g.policy.Grants = grant.Compile(s.Field("grants"), cfg.GetGrants(), grant.Known{
		Secrets: g.set.Names(), Verifier: g.policy.Verifier, Namespace: objects.Namespace,
		UnixSocket: slices.ContainsFunc(g.endpoints, endpoint.Endpoint.IsUnix),
	})
	f.refuseBlanks(s, cfg.ProtoReflect())
	if err := f.explain(g.resource.Problems()); err != nil {
		g.release()
		return nil, err
	}
	for _, note := range g.resource.Notes() {
		env.Log.Warn(f.doc.Place(note.Path) + ": " + string(note.Path) + ": " + note.Text)
	}
	return g, nil
}

// bearerRules keeps the number of previous if tokens are judged as before, so that a reload
// waits for no issuer.
func (g *generation) bearerRules(previous *generation) int {
	if previous == nil {
		return 1
	}
	is, was, old := g.file.config, previous.file.config, previous.policy.Verifier
	sameInput := func(a, b *identity.Provider) bool { return a.Input == b.Input }
	if proto.Equal(is.GetKubernetes(), was.GetKubernetes()) && maps.EqualFunc(g.policy.Verifier.Providers, old.Providers, sameInput) &&
		proto.Equal(&sdsv1.Config{JwtProviders: is.GetJwtProviders()}, &sdsv1.Config{JwtProviders: was.GetJwtProviders()}) {
		return old.BearerRules
	}
	return old.BearerRules + 1
}

func (g *generation) release() {
	g.policy.Catalog.Close()
	g.resource.Release()
}

func (g *generation) compileListeners(s compile.Scope, cfg *sdsv1.Config) {
	if cfg.GetListen() != "" || cfg.GetTls() != nil || cfg.GetSocketMode() != "" {
		g.compileListener(s.Field("listen"), s, endpoint.SDS, &sdsv1.Listener{Listen: cfg.GetListen(), Tls: cfg.GetTls(), SocketMode: cfg.GetSocketMode()})
	}
	for i, listener := range cfg.GetListeners() {
		at := s.Field("listeners").Index(i)
		g.compileListener(at.Field("listen"), at, endpoint.SDS, listener)
	}
	for i, listener := range cfg.GetHttp() {
		at := s.Field("http").Index(i)
		g.compileListener(at.Field("listen"), at, endpoint.HTTP, listener)
	}
	if len(g.endpoints) == 0 {
		s.Field("listen").Fail("there is no listener", "add one, as in listen: unix:///run/sendling/sds.sock")
	}
	if cfg.GetAdmin() != "" {
		g.compileListener(s.Field("admin"), s, endpoint.Admin, &sdsv1.Listener{Listen: cfg.GetAdmin()})
	}
}

func (g *generation) compileListener(address, s compile.Scope, protocol endpoint.Protocol, cfg *sdsv1.Listener) {
	e := endpoint.Compile(address, s, protocol, cfg, filepath.Dir(g.file.path))
	if slices.ContainsFunc(g.endpoints, func(other endpoint.Endpoint) bool {
		// With port 0, one spelling can stand for two addresses.
		return other.Name == e.Name && (other.Protocol == e.Protocol || !strings.HasSuffix(e.Name, ":0"))
	}) {
		address.Fail("another listener has this address", "give each its own")
	}
	g.endpoints = append(g.endpoints, e)
	if !e.TLS {
		return
	}
	at := s.Field("tls").Field("certificate")
	label := string(protocol) + "@" + e.Name
	g.certificates[e] = source.Expect(at, g.set.Inline(at, label+".certificate", cfg.GetTls().GetCertificate()), source.Certificate)
	g.feeds["the certificate of "+e.String()] = feed{Feed: g.certificates[e]}
	if cfg.GetTls().GetClientCa() != nil {
		bundle := g.set.InlineBundle(s.Field("tls").Field("client_ca"), label+".client_ca", cfg.GetTls().GetClientCa())
		g.policy.Verifier.ClientCAs[e.String()] = &identity.ClientCA{Bundle: bundle}
		g.feeds["the client CA of "+e.String()] = feed{Feed: bundle}
	}
}

func (g *generation) compileProviders(s compile.Scope, cfgs map[string]*sdsv1.JwtProvider, previous *generation) {
	for _, name := range slices.Sorted(maps.Keys(cfgs)) {
		var old *identity.Provider
		if previous != nil {
			old = previous.policy.Verifier.Providers[name]
		}
		provider := identity.CompileProvider(s.Key(name), g.set, name, cfgs[name], old)
		g.policy.Verifier.Providers[name] = provider
		if provider.Input != nil {
			g.feeds["JWT provider "+name] = feed{Feed: provider.Input}
		}
	}
}

func (g *generation) compileKubernetes(s compile.Scope, cfg *sdsv1.Kubernetes) catalog.Objects {
	if cfg == nil {
		return catalog.Objects{}
	}
	reviewer := kubernetes.NewReviewer(g.set, s.Field("api"), cfg.GetApi())
	if slices.Contains(cfg.GetAudiences(), "") {
		s.Field("audiences").Fail("an audience is empty", "give the one that callers ask for, as in [sendling-sds]")
	}
	if len(cfg.GetAudiences()) > 0 {
		g.policy.Verifier.Review = identity.ReviewWith(reviewer, cfg.GetAudiences())
	}
	// It is settled now, so that no grant changes its meaning later.
	namespace, err := reviewer.Namespace()
	if err != nil && cfg.GetApi().GetNamespace() == "" {
		s.Field("api").Failf("mend that, or give namespace", "the namespace of names that give none is not known: %v", err)
	}
	return catalog.Objects{API: cfg.GetApi(), Namespace: cmp.Or(cfg.GetApi().GetNamespace(), namespace, "default")}
}

// lacks says why each source that readiness waits for has no value.
func (g *generation) lacks() (reasons []string) {
	for _, label := range slices.Sorted(maps.Keys(g.feeds)) {
		if status := g.feeds[label].Status(); !status.Held && !g.feeds[label].optional {
			reasons = append(reasons, label+": "+status.Err.Error())
		}
	}
	return reasons
}

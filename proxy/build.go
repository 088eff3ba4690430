package proxy

import (
	"errors"
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	sendlingv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/filters"
	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
)

// builder checks and compiles a bootstrap into a proxy, one resource at a time.
type builder struct {
	*Proxy
	env     compile.Env
	checker *support.Checker
}

// build returns a proxy that has not started, or every problem that the bootstrap has.
func build(bootstrap *config.Bootstrap, opts options) (*Proxy, error) {
	registry := filters.Registry()
	checker, err := newChecker(registry)
	if err != nil {
		return nil, err
	}
	b := builder{
		Proxy:   newProxy(bootstrap, opts.log),
		env:     compile.Env{Log: opts.log, LookupEnv: opts.lookupEnv},
		checker: checker,
	}
	cfg := bootstrap.Proto()
	b.compileSettings(cfg)

	root := b.stats.Root()
	b.clusters = cluster.NewManager(opts.log, root)
	b.services = extension.Services{
		Node:      cfg.GetNode(),
		Registry:  registry,
		Clusters:  b.clusters,
		RootStats: root,
		LogSinks:  accesslog.NewSinks(opts.stdout, opts.stderr, opts.log, root),
		Secrets:   secret.NewStore(secret.Options{Log: opts.log, Stats: root, Node: cfg.GetNode(), Clusters: b.clusters}),
		KeySets: jwks.NewCache(jwks.Options{
			Log: opts.log, Clusters: b.clusters, StalenessLimit: b.credentials.GetKeyStalenessLimit().AsDuration(),
		}),
	}

	static := cfg.GetStaticResources()
	for _, c := range static.GetClusters() {
		if c.GetName() != "" {
			b.clusters.Declare(c.GetName())
		}
	}
	for i, s := range static.GetSecrets() {
		_, ctx := b.check(staticPath("secrets", i), s)
		b.services.Secrets.Define(ctx.Scope, s)
	}
	b.compileClusters(static.GetClusters())
	b.compileListeners(static.GetListeners())

	if err := bootstrap.Report(b.problems()); err != nil {
		b.release()
		return nil, err
	}
	b.logNotes()
	return b.Proxy, nil
}

func staticPath(list string, i int) compile.Path {
	return compile.Path("static_resources").Field(list).Index(i)
}

// check opens a resource for msg, and refuses whatever in msg no compiler would act on.
func (b *builder) check(path compile.Path, msg proto.Message) (*compile.Resource, extension.Context) {
	resource := compile.NewResource(b.env, path)
	b.resources = append(b.resources, resource)
	b.checker.Check(resource.Scope(), msg)
	return resource, extension.Context{Scope: resource.Scope(), Services: &b.services, Stats: b.stats.Root()}
}

// compileSettings handles all of the bootstrap but its static resources.
func (b *builder) compileSettings(cfg *bootstrapv3.Bootstrap) {
	settings := &bootstrapv3.Bootstrap{}
	cfg.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		settings.ProtoReflect().Set(field, value)
		return true
	})
	settings.StaticResources = nil
	_, ctx := b.check("", settings)

	if address := cfg.GetAdmin().GetAddress(); address != nil {
		b.adminAddress = new(listener.CompileAddress(ctx.Scope.Field("admin").Field("address"), address))
	}
	for i, extension := range cfg.GetBootstrapExtensions() {
		at := ctx.Scope.Field("bootstrap_extensions").Index(i).Field("typed_config")
		credentials := &sendlingv1.Credentials{}
		if !compile.Unpack(at, extension.GetTypedConfig(), credentials) {
			continue
		}
		if b.credentials != nil {
			at.Fail("this extension is configured twice", "merge the two")
		}
		if limit := credentials.GetKeyStalenessLimit(); limit != nil && limit.AsDuration() == 0 {
			at.Field("key_staleness_limit").Fail("keys would be stale as soon as they were fetched", "give a longer time, such as 3600s")
		}
		b.credentials = credentials
	}
}

func (b *builder) compileClusters(list []*clusterv3.Cluster) {
	seen := make(map[string]bool, len(list))
	for i, cfg := range list {
		resource, ctx := b.check(staticPath("clusters", i), cfg)
		compiled := b.clusters.Compile(ctx, cfg)
		if seen[cfg.GetName()] {
			ctx.Field("name").Fail("another cluster has this name", "give each cluster a name of its own")
			continue
		}
		seen[cfg.GetName()] = true
		b.clusters.Add(compiled, resource)
		b.clusterGates = append(b.clusterGates, resource.Gates()...)
	}
}

func (b *builder) compileListeners(list []*listenerv3.Listener) {
	owners := make(map[string]string)
	for i, cfg := range list {
		resource, ctx := b.check(staticPath("listeners", i), cfg)
		compiled := listener.Compile(ctx, cfg)
		if cfg.GetName() != "" && slices.ContainsFunc(b.listeners, func(l *listener.Listener) bool { return l.Name() == cfg.GetName() }) {
			ctx.Field("name").Fail("another listener has this name", "give each listener a name of its own")
		}
		for _, address := range compiled.Addresses() {
			if owner, taken := owners[address.String()]; taken && address.IsExclusive() {
				ctx.Field("address").Failf("give each listener an address of its own", "listener %q has the address %s too", owner, address)
			}
			owners[address.String()] = compiled.Name()
		}
		b.listeners = append(b.listeners, compiled)
		b.listenerGates = append(b.listenerGates, resource.Gates()...)
	}
}

func (b *builder) problems() error {
	var all []error
	for _, resource := range b.resources {
		for _, problem := range resource.Problems() {
			all = append(all, problem)
		}
	}
	return errors.Join(all...)
}

// logNotes says once what was left out or looks unwise, and keeps that for the admin port.
func (b *builder) logNotes() {
	log := b.env.Log.With("component", "config")
	for _, warning := range b.bootstrap.Warnings() {
		log.Warn(warning)
		b.notes = append(b.notes, warning)
	}
	for _, resource := range b.resources {
		for _, note := range resource.Notes() {
			text := b.bootstrap.Locate(string(note.Path)) + ": "
			if note.Harmless {
				text += "left out: " + note.Text
				log.Info(text)
			} else {
				text += note.Text
				log.Warn(text)
			}
			b.notes = append(b.notes, text)
		}
	}
}

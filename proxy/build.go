package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	bootstrapv1 "github.com/sendling/sendling/api/bootstrap/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/discovered"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/mesh/agentpb"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/kinds"
	"github.com/sendling/sendling/internal/source/sts"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/activity"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/telemetry/statsink"
	"github.com/sendling/sendling/internal/telemetry/tracing"
	"github.com/sendling/sendling/internal/version"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// build returns a proxy that has not started, or every problem that the bootstrap has.
func build(bootstrap *config.Bootstrap, opts options) (*Proxy, error) {
	p := newProxy(bootstrap, opts.log)
	p.options, p.commandLine = opts, opts.commandLine
	s := &p.services
	if bootstrap.IsShortFile() {
		s.LiveRoutes = make(extension.LiveRoutes)
	}
	s.Registry, s.RootStats = opts.registry, p.stats.Root()
	s.LocalIPv6 = opts.commandLine.GetLocalAddressIpVersion() == adminv3.CommandLineOptions_v6
	s.Env = compile.Env{Log: opts.log, LookupEnv: opts.lookupEnv, Runtime: p.runtime}
	var err error
	if s.Checker, err = newChecker(s.Registry); err != nil {
		return nil, err
	}
	s.Checker.UnknownFields = opts.unknownFields

	cfg := bootstrap.Proto()
	settings, ctx := s.Open("", compile.Without(cfg, "static_resources"))
	p.resources = append(p.resources, settings)
	p.readTelemetrySettings(ctx.Scope, cfg)
	p.readSettings(ctx.Scope, cfg)
	s.StatsEviction = cfg.GetStatsEvictionInterval().AsDuration()
	p.assemble(version.Identify(cfg.GetNode()), opts)
	p.compileStatusPorts(ctx.Scope.Field("bootstrap_extensions"), cfg.GetBootstrapExtensions())
	s.Discovery.Update(func() { p.compileResources(ctx, cfg) })

	if err = blame.Report(bootstrap, p.problems()); err == nil || opts.validating {
		p.keepNotes(bootstrap)
	}
	if err != nil {
		p.release()
		return nil, err
	}
	return p, nil
}

// keepNotes logs and lists what the bootstrap has that is left out or unwise.
func (p *Proxy) keepNotes(bootstrap *config.Bootstrap) {
	s := &p.services
	for _, warning := range bootstrap.Warnings() {
		s.Notes.Add(p.namedResource.Scope(), slog.LevelWarn, warning)
	}
	for _, resource := range p.allResources() {
		s.Notes.Keep(resource, func(path compile.Path) string { return bootstrap.Locate(string(path)) })
	}
}

// readSettings takes from the bootstrap what the proxy's parts are made with.
func (p *Proxy) readSettings(s compile.Scope, cfg *bootstrapv3.Bootstrap) {
	if listener.IsIstioSidecar(cfg.GetNode()) {
		s.Field("node").Field("id").Warn("Istio's sidecar role is not supported: the listeners that capture a Pod's traffic are refused, and the rest is untested in that role")
	}
	if address := cfg.GetAdmin().GetAddress(); address != nil {
		p.adminAddress = new(listener.CompileAddress(s.Field("admin").Field("address"), address))
		p.services.Activity = new(activity.Log)
	}
	for i, extension := range cfg.GetBootstrapExtensions() {
		at := s.Field("bootstrap_extensions").Index(i).Field("typed_config")
		credentials := &bootstrapv1.Credentials{}
		if !extension.GetTypedConfig().MessageIs(credentials) || !compile.Unpack(at, extension.GetTypedConfig(), credentials) {
			continue
		}
		if p.credentials != nil {
			at.Fail("this extension is configured twice", "merge the two")
		}
		if limit := credentials.GetKeyStalenessLimit(); limit != nil && limit.AsDuration() == 0 {
			at.Field("key_staleness_limit").Fail("keys would be stale as soon as they were fetched", "give a longer time, such as 3600s")
		}
		p.credentials = credentials
	}
}

// assemble makes the parts that outlive any resource. Proxy.release closes them.
func (p *Proxy) assemble(node *corev3.Node, opts options) {
	s, log, root := &p.services, opts.log, p.stats.Root()
	s.Panics = panics.NewReporter(log, root.Sub("server").Counter("envoy_bug_failures").Inc)
	logging.CountDropped(log, root.Sub("server").Counter("dropped_log_lines").Inc)
	p.files = filewatch.New(log)
	p.clusters = cluster.NewManager(log.With("component", "upstream"), root)
	s.Node, s.Clusters = node, p.clusters
	p.sources = source.NewPool(source.Options{
		Log: log.With("component", "secret"), Stats: root, Files: p.files, Clusters: p.clusters, Drivers: kinds.Drivers(),
	})
	exchanger := sts.Exchanger{Pool: p.sources}
	s.Calls = controlplane.NewDialer(controlplane.Options{Log: log, Stats: root, Clusters: p.clusters, Files: p.files, Exchanger: exchanger})
	s.Callouts = controlplane.NewCalloutDialer(p.clusters, p.files, exchanger)
	s.Callouts.CountCallsIn(root)
	s.Discovery = xds.NewClient(xds.Options{
		Log: log.With("component", "config"), Node: node, Stats: root, Files: p.files, Calls: s.Calls,
		LenientFiles: opts.commandLine.GetAllowUnknownStaticFields() || opts.unknownFields == support.IgnoreUnknown,
	})
	s.Secrets = secret.NewStore(secret.Options{Log: log.With("component", "secret"), Stats: root, Discovery: s.Discovery, Files: p.files, Node: node})
	s.KeySets = jwks.NewCache(jwks.Options{
		Log: log.With("component", "jwt"), Stats: root, Clusters: p.clusters, StalenessLimit: p.credentials.GetKeyStalenessLimit().AsDuration(),
	})
	s.LogSinks = accesslog.NewSinks(opts.stdout, opts.stderr, log, root)
	s.LogSinks.Panics = s.Panics
	s.LogSinks.UseGRPC(s.Callouts, node)
	s.Tracers = &tracing.Tracers{Dialer: s.Callouts, Node: node, Stats: root, Tokens: s.LogSinks.Tokens, Checker: s.Checker}
	s.HealthCheckFailed = p.healthCheckFailed.Load
	p.discovered = discovered.NewSet()
	s.Discovered = p.discovered
	p.clusterSet = newClusterSet(s, p.clusters)
	p.listeners = listener.NewManager(s, opts.listeners)
	s.Internal = p.listeners
	if opts.listeners.FreePorts && p.adminAddress != nil {
		p.adminAddress = new(p.adminAddress.OnFreePort())
	}
}

// compileResources compiles each thing after those that it can refer to.
func (p *Proxy) compileResources(ctx extension.Context, cfg *bootstrapv3.Bootstrap) {
	static, dynamic, dynamicAt := cfg.GetStaticResources(), cfg.GetDynamicResources(), ctx.Scope.Field("dynamic_resources")
	for _, c := range static.GetClusters() {
		if c.GetName() != "" {
			p.clusters.Declare(c.GetName())
		}
	}
	if dynamic.GetCdsConfig() != nil {
		p.clusters.AllowLate()
	}
	p.clusters.Configure(ctx.Scope.Field("cluster_manager"), cfg.GetClusterManager())
	p.clusters.ConfigureReports(ctx.Field("cluster_manager"), cfg.GetClusterManager())
	ads := dynamicAt.Field("ads_config").NewPart()
	p.resources = append(p.resources, ads)
	if dynamic.GetAdsConfig() != nil {
		ctx.Discovery.UseADS(ads.Scope(), dynamic.GetAdsConfig())
	}
	p.configureRuntime(ctx.Field("layered_runtime"), cfg.GetLayeredRuntime())
	ctx.Overload.Configure(ctx.Scope.Field("overload_manager"), ctx.RootStats, cfg.GetOverloadManager())

	// No more would be reported, and a small file can list very many faulty resources.
	faulty := 0
	add := func(build func() *compile.Resource) {
		if faulty > blame.MostShown {
			return
		}
		resource := build()
		p.resources = append(p.resources, resource)
		faulty += min(len(resource.Problems()), 1)
	}
	for i, s := range static.GetSecrets() {
		add(func() *compile.Resource {
			resource, ctx := ctx.Open(staticPath("secrets", i), s)
			ctx.Secrets.Define(ctx.Scope, s)
			return resource
		})
	}
	p.defineSources(ctx.Scope.Field("bootstrap_extensions"), cfg.GetBootstrapExtensions())
	p.actAsAgent(ctx.Scope.Field("bootstrap_extensions"), cfg.GetBootstrapExtensions())
	clusters := make(map[string]*compile.Resource)
	for i, c := range static.GetClusters() {
		add(func() *compile.Resource {
			clusters[c.GetName()] = p.clusterSet.AddStatic(staticPath("clusters", i), c.GetName(), c)
			return clusters[c.GetName()]
		})
	}
	ctx.Tracers.Configure(ctx.Scope.Field("tracing"), cfg.GetTracing())
	p.statSinks = statsink.Compile(ctx, cfg, &p.stats, p.sampleGauges)
	p.install(ctx.Field("bootstrap_extensions"), cfg.GetBootstrapExtensions())
	for i, l := range static.GetListeners() {
		name := cmp.Or(l.GetName(), fmt.Sprint("listener_", i))
		add(func() *compile.Resource { return p.listeners.Set().AddStatic(staticPath("listeners", i), name, l) })
	}
	if dynamic.GetLdsConfig() == nil {
		ctx.Tracers.WarnIfUnused(ctx.Scope.Field("tracing"))
	}

	p.cds = p.subscribe(dynamicAt.Field("cds_config"), dynamic.GetCdsConfig(), xds.ClusterType(), p.clusterSet, ctx.RootStats.Sub("cluster_manager.cds"))
	controlplane.FindCycles(clusters, ads, p.cds)
	if !warmup.AllSettled(p.cds.Gates()) {
		// A file of listeners is read now, where Envoy would have had an answer from CDS first.
		ctx.Clusters = clustersToCome{p.clusters}
		defer func() { ctx.Clusters = p.clusters }()
	}
	p.lds = p.subscribe(dynamicAt.Field("lds_config"), dynamic.GetLdsConfig(), xds.ListenerType(), p.listeners.Set(), ctx.RootStats.Sub("listener_manager.lds"))
}

// install sets up the bootstrap extensions that are not the proxy's own settings.
func (p *Proxy) install(ctx extension.Context, list []*corev3.TypedExtensionConfig) {
	p.facilities = ctx.NewPart()
	p.resources = append(p.resources, p.facilities)
	ctx.Scope, ctx.Stats = p.facilities.Scope(), ctx.RootStats
	for i, cfg := range list {
		own := []proto.Message{&bootstrapv1.Credentials{}, &bootstrapv1.StatusPorts{}, &secretsv1.Sources{}, &agentpb.Agent{}}
		if !slices.ContainsFunc(own, cfg.GetTypedConfig().MessageIs) {
			ctx.Registry.Install(ctx.Index(i), cfg)
		}
	}
}

func staticPath(list string, i int) compile.Path {
	return compile.Path("static_resources").Field(list).Index(i)
}

func (p *Proxy) configureRuntime(ctx extension.Context, cfg *bootstrapv3.LayeredRuntime) {
	p.runtime.Configure(runtimekeys.Context{
		Scope: ctx.Scope, Discovery: ctx.Discovery, Stats: ctx.RootStats, ServiceCluster: ctx.Node.GetCluster(),
		Admit: func(kind, name string, msg proto.Message, build func(compile.Scope)) (*compile.Resource, error) {
			return ctx.Admit(kind, name, msg, func(ctx extension.Context) { build(ctx.Scope) })
		},
	}, cfg)
}

// subscribe returns CDS or LDS as a resource of its own, since each starts in its turn. cfg may be nil.
func (p *Proxy) subscribe(s compile.Scope, cfg *corev3.ConfigSource, kind xds.Type, consumer xds.Consumer, scope stats.Scope) *compile.Resource {
	resource := s.NewPart()
	if s = resource.Scope(); cfg != nil {
		if source := p.services.Discovery.Compile(s, cfg); source != nil {
			s.Await(source.Subscribe(s, xds.Watch{Type: kind, Consumer: consumer, Stats: scope}).Gate())
		}
	}
	return resource
}

func (p *Proxy) allResources() []*compile.Resource {
	return append(slices.Clip(p.resources), p.cds, p.lds)
}

func (p *Proxy) problems() error {
	var all []error
	for _, resource := range p.allResources() {
		for _, problem := range resource.Problems() {
			all = append(all, problem)
		}
	}
	return errors.Join(all...)
}

package runtimekeys

import (
	"maps"
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	runtimev3 "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// Context is the position of layered_runtime, with what its layers need of the proxy.
// (extension.Context cannot serve, since that package builds on this one.)
type Context struct {
	compile.Scope
	Discovery *xds.Client
	// ServiceCluster is the node's cluster.
	ServiceCluster string
	// Stats has no prefix.
	Stats stats.Scope
	// Admit is extension.Services.Admit.
	Admit func(kind, name string, msg proto.Message, build func(compile.Scope)) (*compile.Resource, error)
}

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&bootstrapv3.LayeredRuntime{}, "layers"),
		support.Honour(&bootstrapv3.RuntimeLayer{}, "name", "static_layer", "admin_layer", "rtds_layer", "disk_layer"),
		support.Honour(&bootstrapv3.RuntimeLayer_DiskLayer{}, "symlink_root", "subdirectory", "append_service_cluster"),
		support.Honour(&bootstrapv3.RuntimeLayer_AdminLayer{}),
		support.Honour(&bootstrapv3.RuntimeLayer_RtdsLayer{}, "name", "rtds_config"),
		support.Honour(&runtimev3.Runtime{}, "name", "layer"),
	}
}

// Configure compiles layered_runtime, once. If that is nil or has no layers, there is an admin layer alone.
func (st *Store) Configure(ctx Context, cfg *bootstrapv3.LayeredRuntime) {
	st.ctx = ctx
	st.stats().Counter("load_error")
	var layers []*layer
	for i, layerCfg := range cfg.GetLayers() {
		s := ctx.Field("layers").Index(i)
		if slices.ContainsFunc(layers, func(l *layer) bool { return l.name == layerCfg.GetName() }) {
			s.Field("name").Fail("another layer has this name", "give each layer a name of its own")
		}
		layers = append(layers, st.compileLayer(s, layerCfg))
	}
	if len(layers) == 0 {
		st.admin = &layer{name: "admin"}
		layers = append(layers, st.admin)
	}
	st.change(func() { st.layers = layers })
	ctx.OnRelease(func() {
		for _, l := range layers {
			l.keepNotes(nil)
		}
	})

	// A file is applied at once, so the layers must be in place first.
	for i, layerCfg := range cfg.GetLayers() {
		if rtds := layerCfg.GetRtdsLayer(); rtds != nil {
			st.subscribe(ctx.Field("layers").Index(i).Field("rtds_layer"), rtds, layers[i])
		}
		if disk := layerCfg.GetDiskLayer(); disk != nil {
			st.readDisk(ctx.Field("layers").Index(i).Field("disk_layer"), disk, layers[i])
		}
	}
}

func (st *Store) compileLayer(s compile.Scope, cfg *bootstrapv3.RuntimeLayer) *layer {
	l := &layer{name: cfg.GetName(), entries: flatten(s.Field("static_layer"), cfg.GetStaticLayer())}
	if cfg.GetAdminLayer() != nil {
		if st.admin != nil {
			s.Field("admin_layer").Fail("there is already an admin layer", "keep only one")
		}
		st.admin = l
	}
	return l
}

func (st *Store) subscribe(s compile.Scope, cfg *bootstrapv3.RuntimeLayer_RtdsLayer, l *layer) {
	if cfg.GetName() == "" {
		s.Field("name").Fail("no resource is named", "set it to the name under which the server has the layer")
		return
	}
	if cfg.GetRtdsConfig() == nil {
		s.Fail("no source is given", "set rtds_config")
		return
	}
	source := st.ctx.Discovery.Compile(s.Field("rtds_config"), cfg.GetRtdsConfig())
	if source == nil {
		return
	}
	subscription := source.Subscribe(s.Field("rtds_config"), xds.Watch{
		Type: xds.RuntimeType(), Names: []string{cfg.GetName()}, Consumer: discoveredLayer{st, l}, Stats: st.stats(),
	})
	st.gates = append(st.gates, subscription.Gate())
}

// discoveredLayer consumes RTDS for one layer.
type discoveredLayer struct {
	store *Store
	layer *layer
}

func (d discoveredLayer) Apply(update xds.Update) error {
	if len(update.Removed) > 0 && len(update.Changed) == 0 {
		d.store.change(func() { d.layer.entries = nil })
		d.layer.keepNotes(nil)
	}
	for _, resource := range update.Changed {
		cfg := resource.Message.(*runtimev3.Runtime)
		err := d.store.replace(d.layer, cfg, func(s compile.Scope) entries { return flatten(s.Field("layer"), cfg.GetLayer()) })
		if err != nil {
			return err
		}
	}
	return nil
}

// replace gives l the entries that build returns, unless they are refused.
func (st *Store) replace(l *layer, cfg *runtimev3.Runtime, build func(compile.Scope) entries) error {
	var fresh entries
	resource, err := st.ctx.Admit("runtime layer", cfg.GetName(), cfg, func(s compile.Scope) { fresh = build(s) })
	if err != nil {
		st.stats().Counter("load_error").Inc()
		return err
	}
	st.change(func() { l.entries = fresh })
	l.keepNotes(resource)
	return nil
}

func (l *layer) keepNotes(resource *compile.Resource) {
	if l.noted != nil {
		l.noted.Release()
	}
	l.noted = resource
}

// flatten joins nested keys with dots.
func flatten(s compile.Scope, tree *structpb.Struct) entries {
	flat := make(entries)
	flat.addTree(s, "", tree)
	return flat
}

func (e entries) addTree(s compile.Scope, prefix string, tree *structpb.Struct) {
	for _, name := range slices.Sorted(maps.Keys(tree.GetFields())) {
		key, value := prefix+name, tree.GetFields()[name]
		switch kind := value.GetKind().(type) {
		case nil, *structpb.Value_NullValue, *structpb.Value_ListValue:
			s.Key(key).Fail("the value is empty or a list", "write a number, a boolean, text, or a numerator and denominator")
			continue
		case *structpb.Value_StructValue:
			if !isFraction(kind.StructValue) {
				e.addTree(s, key+".", kind.StructValue)
				continue
			}
		}
		e[key] = entry{value, spell(value)}
		noteBuiltIn(s, key)
	}
}

// isFraction tells a FractionalPercent, whose zero is written {}, from a group of keys.
func isFraction(tree *structpb.Struct) bool {
	fields := tree.GetFields()
	return len(fields) == 0 || fields["numerator"] != nil || fields["denominator"] != nil
}

package route

import (
	"fmt"
	"maps"
	"slices"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// filterSettings is typed_per_filter_config, merged over every level. It is a list because
// it is short, and usually empty.
type filterSettings []filterSetting

type filterSetting struct {
	name     string
	disabled bool
	// configs has one for each level that gives one, the most specific last.
	configs []message.FilterConfig
}

func (f filterSettings) find(name string) (filterSetting, bool) {
	for i := range f {
		if f[i].name == name {
			return f[i], true
		}
	}
	return filterSetting{}, false
}

// with returns f under a more specific setting. One that only turns a filter on or off
// keeps the configuration from the levels above.
func (f filterSettings) with(setting filterSetting) filterSettings {
	outer, _ := f.find(setting.name)
	setting.configs = slices.Concat(outer.configs, setting.configs)
	others := slices.DeleteFunc(slices.Clone(f), func(s filterSetting) bool { return s.name == setting.name })
	return append(others, setting)
}

// filterSettings compiles one level's typed_per_filter_config, at ctx, over those of the levels above.
func (c *compiler) filterSettings(ctx extension.Context, configs map[string]*anypb.Any, settings filterSettings) filterSettings {
	if len(configs) == 0 {
		return settings
	}
	for _, name := range slices.Sorted(maps.Keys(configs)) {
		at := ctx.Key(name)
		at.FilterName = name
		if !ctx.HasHTTPFilter(name) && !c.strayNames[name] {
			c.strayNames[name] = true
			at.Warn(fmt.Sprintf("no filter is named %q, so this has no effect; the key is the filter's name, not its type", name))
		}
		setting := compileFilterSetting(at, configs[name])
		outer, _ := settings.find(name)
		for _, config := range outer.configs {
			if aware, ok := config.(extension.OutrankedAware); ok && len(setting.configs) > 0 {
				aware.Outranked(at.Scope)
			}
		}
		settings = settings.with(setting)
	}
	return settings
}

func compileFilterSetting(ctx extension.Context, packed *anypb.Any) filterSetting {
	setting := filterSetting{name: ctx.FilterName}
	var wrapper routev3.FilterConfig
	var config message.FilterConfig
	switch {
	case !packed.MessageIs(&wrapper):
		config = ctx.Registry.CompileRouteConfig(ctx, packed, false)
	case !compile.Unpack(ctx.Scope, packed, &wrapper):
	case wrapper.GetDisabled():
		setting.disabled = true
	case wrapper.GetConfig() == nil:
		ctx.Fail("it neither configures nor disables the filter",
			"set disabled: true or a config; config: {} turns on a filter that is disabled by default")
	case wrapper.GetConfig().GetTypeUrl() != "":
		config = ctx.Registry.CompileRouteConfig(ctx.Field("config"), wrapper.GetConfig(), wrapper.GetIsOptional())
	}
	if config != nil {
		setting.configs = []message.FilterConfig{config}
	}
	return setting
}

// FilterConfigs returns a filter's configuration from every level that has one: the route
// configuration, the virtual host, the route and then the weighted cluster. The list is only
// read, and route may be nil.
func FilterConfigs(route message.Route, filter string) []message.FilterConfig {
	entry, ok := route.(*Entry)
	if !ok {
		return nil
	}
	setting, _ := entry.filters.find(filter)
	return setting.configs
}

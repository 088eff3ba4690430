package e2e

import "testing"

func TestMistakesInDiscoveredParts(t *testing.T) {
	t.Parallel()
	source := modeXDS.source()
	filter := func(extensionType string, fields ...string) listener {
		return listener{filters: []string{discoveredFilter("f", source, extensionType, fields...)}}
	}
	scopes := func(scopes ...string) listener {
		return listener{}.withFilters(tenantScopes("scoped_route_configurations_list: {scoped_route_configurations: " + list(scopes...) + "}"))
	}
	routes := scopeRoutesSaying("a")
	for want, in := range map[string]listener{
		"so the filters after it would never run": filter("filters.http.router.v3.Router"),
		"is not supported as an HTTP filter":      filter(managerType),
		"is not in the type_urls":                 filter(injectorType, "default_config: "+typed(jwtType)),
		"there is no default to apply":            filter(jwtType, "apply_default_config_without_warming: true"),
		`scopes "a" and "b" have the same key`:    scopes(tenantScope("a", "k", routes), tenantScope("b", "k", routes)),
		"another scope has this name":             scopes(tenantScope("a", "k", routes), tenantScope("a", "l", routes)),
		"exactly one route configuration":         scopes(tenantScope("a", "k", "")),
		"set rds_config_source":                   scopes(tenantScope("a", "k", "route_configuration_name: r")),
		"rds.route_config_name: no name is given": listener{}.withRDS(`""`, source),
		"missing.yaml":                            listener{}.withRDS("r", "{path_config_source: {path: missing.yaml}}"),
	} {
		output, code := validate(t, "envoy.yaml", gateway(in, cluster{}, cluster{name: "xds", protocol: h2}))
		wantEqual(t, "exit code for "+want, code, 1)
		wantContains(t, "the error", output, want)
	}
}

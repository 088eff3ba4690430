// Package discovered holds the parts of listeners and clusters that a control plane
// changes on their own: route tables (RDS), their scopes (SRDS) and virtual hosts (VHDS),
// and filters (ECDS).
//
// Everything here runs under the discovery client's lock, except the dumps and what
// requests call, which read immutable values.
package discovered

import (
	"context"
	"slices"
	"sync"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/warmup"
)

// Set is all that one proxy has discovered. It implements extension.Discovered.
type Set struct {
	routes         map[feedKey]*routeFeed
	scopes         map[feedKey]*scopeFeed
	httpFilters    map[feedKey]*filterFeed[message.Filter]
	networkFilters map[feedKey]*filterFeed[message.NetworkFilter]

	routeDumps        listing[*adminv3.RoutesConfigDump_DynamicRouteConfig]
	inlineScopeDumps  listing[*adminv3.ScopedRoutesConfigDump_InlineScopedRouteConfigs]
	dynamicScopeDumps listing[*adminv3.ScopedRoutesConfigDump_DynamicScopedRouteConfigs]
	filterDumps       listing[*adminv3.EcdsConfigDump_EcdsFilterConfig]

	// mu orders the start of a waiter with Close.
	mu      sync.Mutex
	open    context.Context
	close   context.CancelFunc
	waiters sync.WaitGroup
}

// NewSet returns an empty set.
func NewSet() *Set {
	s := &Set{
		routes:         make(map[feedKey]*routeFeed),
		scopes:         make(map[feedKey]*scopeFeed),
		httpFilters:    make(map[feedKey]*filterFeed[message.Filter]),
		networkFilters: make(map[feedKey]*filterFeed[message.NetworkFilter]),
	}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

// Close ends the set's goroutines. They take the discovery client's lock, so the caller
// must not hold it. What the set holds is released with the resources that use it.
func (s *Set) Close() {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.waiters.Wait()
}

// Gates returns what stands between the updates that were accepted and their serving. An
// update or a release may leave one of them unsettled for good, so ask again after either.
func (s *Set) Gates() (gates []*warmup.Gate) {
	for _, r := range s.routes {
		gates = append(gates, r.gates()...)
	}
	for _, c := range s.scopes {
		gates = append(gates, c.gates()...)
	}
	for _, c := range s.httpFilters {
		gates = append(gates, c.gates()...)
	}
	for _, c := range s.networkFilters {
		gates = append(gates, c.gates()...)
	}
	return slices.DeleteFunc(gates, (*warmup.Gate).IsSettled)
}

func (s *Set) spawn(waiter func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() == nil {
		s.waiters.Go(waiter)
	}
}

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&hcmv3.Rds{}, "config_source", "route_config_name"),
		support.Honour(&hcmv3.ScopedRoutes{},
			"name", "scope_key_builder", "rds_config_source", "scoped_route_configurations_list", "scoped_rds"),
		support.Honour(&hcmv3.ScopedRds{}, "scoped_rds_config_source"),
		support.Honour(&hcmv3.ScopedRouteConfigurationsList{}, "scoped_route_configurations"),
		support.Honour(&hcmv3.ScopedRoutes_ScopeKeyBuilder{}, "fragments"),
		support.Honour(&hcmv3.ScopedRoutes_ScopeKeyBuilder_FragmentBuilder{}, "header_value_extractor"),
		support.Honour(&extractorConfig{}, "name", "element_separator", "index", "element"),
		support.Honour(&elementConfig{}, "separator", "key"),
		support.Honour(&routev3.ScopedRouteConfiguration{}, "name", "key", "route_configuration_name", "route_configuration").
			Refused("remove it, and the scope's routes are fetched with the scope", "on_demand"),
		support.Honour(&routev3.ScopedRouteConfiguration_Key{}, "fragments"),
		support.Honour(&routev3.ScopedRouteConfiguration_Key_Fragment{}, "string_key"),
	}
}

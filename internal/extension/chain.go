package extension

import (
	"fmt"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

func chainTables() []support.Table {
	return []support.Table{
		support.Honour(&hcmv3.HttpFilter{}, "name", "typed_config", "config_discovery", "is_optional", "disabled"),
		support.Honour(&listenerv3.Filter{}, "name", "typed_config", "config_discovery"),
		support.Honour(&corev3.ExtensionConfigSource{},
			"config_source", "type_urls", "default_config", "apply_default_config_without_warming"),
	}
}

// CompileHTTPChain compiles a connection manager's filters. ctx is the list's position.
func (r *Registry) CompileHTTPChain(ctx Context, filters []*hcmv3.HttpFilter) message.Handler {
	return compileHTTPChain(ctx, &r.httpFilters, filters)
}

// CompileUpstreamChain compiles a cluster's or a router's upstream filters, which end
// by calling the request's Endpoint. It returns nil if there are none.
func (r *Registry) CompileUpstreamChain(ctx Context, filters []*hcmv3.HttpFilter) message.Handler {
	if len(filters) == 0 {
		return nil
	}
	return compileHTTPChain(ctx, &r.upstreamFilters, filters)
}

func compileHTTPChain(ctx Context, p *place[message.Filter], filters []*hcmv3.HttpFilter) message.Handler {
	if ctx.httpFilterNames == nil {
		ctx.httpFilterNames = make(map[string]bool)
	}
	var enrolments, outermost, chain []message.NamedFilter
	for i, cfg := range filters {
		ctx.httpFilterNames[cfg.GetName()] = true
		last := i == len(filters)-1
		if last && cfg.GetDisabled() {
			ctx.Index(i).Field("disabled").Fail("the last filter cannot be disabled", "remove this field")
		}
		// A chain must have an end, so its last filter is never optional.
		filter, ok := compileFilter(ctx.Index(i), p, cfg, cfg.GetIsOptional() && !last, last, Discovered.HTTPFilter)
		if enroller, enrols := filter.(Enroller); enrols {
			enrolments = append(enrolments, message.NamedFilter{Name: cfg.GetName(), Filter: enroller.Enrolment(), Disabled: cfg.GetDisabled()})
		}
		switch named := (message.NamedFilter{Name: cfg.GetName(), Filter: filter, Disabled: cfg.GetDisabled()}); {
		case !ok:
		case p.roster.startsChain(cfg):
			outermost = append(outermost, named)
		default:
			chain = append(chain, named)
		}
	}
	p.roster.requireAny(ctx, len(filters))
	return message.Chain(slices.Concat(enrolments, outermost, chain))
}

// Enroller is an HTTP filter that must also learn of the requests that an earlier filter answers.
type Enroller interface {
	// Enrolment returns what stands for the filter at the very start of its chain.
	Enrolment() message.Filter
}

// CompileNetworkChain compiles a filter chain's filters. ctx is the list's position.
func (r *Registry) CompileNetworkChain(ctx Context, filters []*listenerv3.Filter) message.ConnHandler {
	var chain []message.NetworkFilter
	for i, cfg := range filters {
		switch filter, ok := compileFilter(ctx.Index(i), &r.networkFilters, cfg, false, i == len(filters)-1, Discovered.NetworkFilter); {
		case !ok:
		case r.networkFilters.roster.startsChain(cfg):
			chain = slices.Insert(chain, 0, filter)
		default:
			chain = append(chain, filter)
		}
	}
	r.networkFilters.roster.requireAny(ctx, len(filters))
	var next message.ConnHandler
	for _, filter := range slices.Backward(chain) {
		next = networkLink{filter, next}
	}
	return next
}

type networkLink struct {
	filter message.NetworkFilter
	next   message.ConnHandler
}

func (l networkLink) Serve(conn *message.Conn) { l.filter.Serve(conn, l.next) }

type filterConfig interface {
	GetName() string
	GetTypedConfig() *anypb.Any
	GetConfigDiscovery() *corev3.ExtensionConfigSource
}

// discoverer is the method of [Discovered] for one kind of filter.
type discoverer[Product any] func(Discovered, Context, Slot[Product]) Product

func compileFilter[Product any](ctx Context, p *place[Product], cfg filterConfig, optional, last bool, discover discoverer[Product]) (filter Product, ok bool) {
	ctx.FilterName = cfg.GetName()
	if source := cfg.GetConfigDiscovery(); source != nil {
		ctx = ctx.Field("config_discovery")
		slot, ok := slotFor(ctx, p, source, optional, last)
		if ok {
			filter = discover(ctx.Discovered, ctx, slot)
		}
		return filter, ok
	}
	typed := ctx.Field("typed_config")
	found, ok := p.roster.find(typed, cfg.GetTypedConfig(), optional)
	if !ok {
		return filter, false
	}
	switch {
	case found.terminal && !last:
		ctx.Failf("move it to the end", "filter %q ends the chain, so those after it would never run", cfg.GetName())
	case !found.terminal && last:
		ctx.Failf(p.roster.terminalFix(), "filter %q cannot end the chain", cfg.GetName())
	}
	return compileAt(typed, p, cfg.GetTypedConfig(), optional), true
}

// slot returns false if no filter that the source may send could stand at this position.
func slotFor[Product any](ctx Context, p *place[Product], source *corev3.ExtensionConfigSource, optional, last bool) (Slot[Product], bool) {
	slot := Slot[Product]{
		Config:   source,
		Kind:     p.roster.kind,
		Refusals: make(map[string]string),
		Compile:  func(ctx Context, packed *anypb.Any) Product { return compileAt(ctx, p, packed, false) },
	}
	var usable bool
	var refusals []string
	for _, url := range source.GetTypeUrls() {
		name := compile.TypeName(&anypb.Any{TypeUrl: url})
		refusal := p.roster.refusal(name, last)
		if refusal == "" && p.roster.standings[name].outermost && !p.roster.onlyOutermost(source) {
			refusal = fmt.Sprintf("type %s starts the chain, so no other type can be listed with it", name)
		}
		if slot.Refusals[name] = refusal; refusal == "" {
			usable = true
		} else {
			refusals = append(refusals, refusal)
		}
	}
	switch at, why := ctx.Field("type_urls"), strings.Join(refusals, ", and "); {
	case why == "":
	case usable:
		at.Warn(why + ", so it will be refused if it is sent")
	case optional:
		at.Warn(why + ", so the filter is skipped because it is optional")
	default:
		at.Fail(why, "list a type that can stand here; docs/compatibility.md lists what is supported")
	}
	return slot, usable
}

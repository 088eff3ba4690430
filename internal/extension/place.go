package extension

import (
	"fmt"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
)

// place holds the extensions that can stand in one kind of position. It has no methods,
// since Go would compile them again, for each Product, in every package that sees a [Context].
type place[Product any] struct {
	roster    roster
	factories map[string]*Factory[Product]
}

func register[Product any](p *place[Product], factory *Factory[Product], at standing) {
	if factory == nil {
		return
	}
	p.roster.add(factory.typeName, at)
	if p.factories == nil {
		p.factories = make(map[string]*Factory[Product])
	}
	p.factories[factory.typeName] = factory
}

func compileAt[Product any](ctx Context, p *place[Product], packed *anypb.Any, optional bool) (product Product) {
	if _, ok := p.roster.find(ctx, packed, optional); ok {
		product = p.factories[compile.TypeName(packed)].compile(ctx, packed)
	}
	return product
}

// roster knows which types can stand in a place, and where in its chain.
type roster struct {
	// noun is for errors, and kind for statistics.
	noun, kind string
	standings  map[string]standing
	// terminalType is suggested when a chain has no end.
	terminalType string
}

// standing is where in a chain a filter must be.
type standing struct{ terminal, outermost bool }

func (r *roster) add(typeName string, at standing) {
	if _, taken := r.standings[typeName]; taken {
		panic(fmt.Sprintf("extension: %s is registered twice as %s", typeName, r.noun))
	}
	if r.standings == nil {
		r.standings = make(map[string]standing)
	}
	r.standings[typeName] = at
	if at.terminal && r.terminalType == "" {
		r.terminalType = typeName
	}
}

func (r *roster) find(ctx Context, packed *anypb.Any, optional bool) (standing, bool) {
	name := compile.TypeName(packed)
	found, ok := r.standings[name]
	switch {
	case ok:
	case optional:
		ctx.Warn(fmt.Sprintf("type %s is not supported as %s, and is skipped because it is optional", name, r.noun))
	case name == "":
		ctx.Fail("no type is given", `add typed_config with an "@type": an extension is chosen by its type, not its name`)
	default:
		ctx.Failf("remove it; docs/compatibility.md lists what is supported", "type %s is not supported as %s", name, r.noun)
	}
	return found, ok
}

func (r *roster) startsChain(cfg filterConfig) bool {
	return r.standings[compile.TypeName(cfg.GetTypedConfig())].outermost || r.onlyOutermost(cfg.GetConfigDiscovery())
}

// onlyOutermost reports whether every filter that a source may send starts the chain.
func (r *roster) onlyOutermost(source *corev3.ExtensionConfigSource) bool {
	urls := source.GetTypeUrls()
	return len(urls) > 0 && !slices.ContainsFunc(urls, func(url string) bool {
		return !r.standings[compile.TypeName(&anypb.Any{TypeUrl: url})].outermost
	})
}

func (r *roster) refusal(typeName string, last bool) string {
	switch found, ok := r.standings[typeName]; {
	case !ok:
		return fmt.Sprintf("type %q is not supported as %s", typeName, r.noun)
	case found.terminal && !last:
		return fmt.Sprintf("type %s ends the chain, so the filters after it would never run", typeName)
	case !found.terminal && last:
		return fmt.Sprintf("type %s cannot end the chain", typeName)
	}
	return ""
}

func (r *roster) requireAny(ctx Context, filters int) {
	if filters == 0 {
		ctx.Fail("there are no filters", r.terminalFix())
	}
}

func (r *roster) terminalFix() string {
	return fmt.Sprintf("end the list with a terminal filter such as %s", r.terminalType)
}

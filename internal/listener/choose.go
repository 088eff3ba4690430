package listener

import (
	"slices"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// ChooseChain returns the index in filter_chains of the one that a connection would get, or -1.
func ChooseChain(s compile.Scope, cfg *listenerv3.Listener, a *message.Arrival) int {
	var chains []*chain
	for _, c := range cfg.GetFilterChains() {
		chains = append(chains, &chain{match: compileMatch(s, c.GetFilterChainMatch())})
	}
	return slices.Index(chains, bestMatch(chains, a))
}

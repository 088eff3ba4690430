package manager

import (
	"maps"

	"github.com/sendling/sendling/internal/message"
)

// Rehearse cleans and routes a request that no codec brought, and gives it to chain in place
// of any of the manager's own. It does no I/O on conn.
func (m *Manager) Rehearse(conn *message.Conn, req *message.Request, chain message.Handler) (*message.Response, error) {
	dry := *m
	dry.progress, dry.tracing = nil, nil
	dry.chain, dry.upgrades = chain, maps.Clone(m.upgrades)
	for kind, cfg := range dry.upgrades {
		dry.upgrades[kind] = upgrade{enabled: cfg.enabled, chain: chain}
	}
	c := &connection{Manager: &dry, conn: conn, peer: m.inbound.describePeer(conn)}
	c.begin(req)
	return c.handle(req)
}

package manager

import (
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/overload"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// shedding is the overload manager's say in requests. It is nil if it has none.
type shedding struct {
	overload.Actions
	marksReplies        bool
	refused, keptNoMore *stats.Counter
}

func compileShedding(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) *shedding {
	actions := ctx.Overload.Actions
	if actions.StopAcceptingRequests == nil && actions.ShedRequests == nil && actions.DisableKeepalive == nil {
		return nil
	}
	return &shedding{
		Actions:      actions,
		marksReplies: cfg.GetAppendLocalOverload(),
		refused:      ctx.Stats.Counter("downstream_rq_overload_close"),
		keptNoMore:   ctx.Stats.Counter("downstream_cx_overload_disable_keepalive"),
	}
}

// refuse returns nil if the request may go on.
func (s *shedding) refuse(req *message.Request) *message.Response {
	if req.Info.Conn.BypassesOverload || !s.ShedRequests.Applies() && !s.StopAcceptingRequests.Applies() {
		return nil
	}
	s.refused.Inc()
	reply := message.LocalReply(req, 503, "envoy overloaded", "overload")
	if s.marksReplies {
		reply.Header.Add("x-envoy-local-overloaded", "true")
	}
	return reply
}

// dropKeepalive asks the client to go away after the response at hand, if the proxy is overloaded.
func (c *connection) dropKeepalive() {
	if !c.conn.BypassesOverload && c.shedding.DisableKeepalive.Applies() && c.drained.CompareAndSwap(false, true) {
		c.shedding.keptNoMore.Inc()
		c.stats.drainCloses.Inc()
		c.server.Drain()
	}
}

package gate

import (
	"testing"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// oneRoute is a table whose only route is a copy of its present self.
type oneRoute struct {
	message.Route
	entry *entry
}

func (r *oneRoute) Match(*message.Request) message.Route { return new(*r) }

func (r *oneRoute) FilterConfig(string) message.FilterConfig { return r.entry }

func TestARequestThatAReloadOvertakesIsRoutedAgain(t *testing.T) {
	scope := new(stats.Store).Root()
	g := &gate{entrance: localPort{to: api, scheme: "https", anyHost: true}, auditor: auditor{allowed: scope.Counter("a"), denied: scope.Counter("d")}}
	for want, after := range map[int]*entry{200: {upstream: "new"}, 403: {closed: true}, 503: {upstream: "old"}} {
		routes := &oneRoute{entry: &entry{upstream: "old"}}
		req := &message.Request{Method: "GET", Path: "/", Info: &message.Info{Routes: routes}}
		resp, err := g.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			if g.entryOf(req.Info.Route).upstream != "old" {
				return message.NewResponse(200), nil
			}
			routes.entry = after
			req.Info.Flags |= message.NoClusterFound
			return message.LocalReply(req, 503, "", "cluster_not_found"), nil
		}))
		if err != nil || resp.Status != want {
			t.Errorf("with %+v after the reload: %+v, %v; want %d", after, resp, err, want)
		}
	}
}

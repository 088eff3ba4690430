package router

import (
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/relay"
)

// tunnelOpened is what a pool would count, had the request gone through one.
const tunnelOpened extension.RouterEvent = "upstream_rq_total"

// terminate makes one attempt at a tunnel that ends here. No upstream filter runs, since
// no header is sent, and so the attempt needs no fork of the request.
func (x *exchange) terminate() (*message.Response, error) {
	upstream, err := x.cluster.DialFor(x.req, x.selection)
	if err != nil {
		return nil, err
	}
	x.req.Info.Upstream.Answered = time.Now()
	resp := relay.Answer(x.req, upstream, relay.Meters{}, nil)
	x.cluster.Count(tunnelOpened)
	x.cluster.CountFailure(resp.Status) // No failure, but the status is ours all the same.
	return resp, nil
}

package router

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
)

// runMirrored also sends copies of the request, and waits for none of them.
func (x *exchange) runMirrored() (*message.Response, error) {
	var tee *replay.Tee
	for _, policy := range x.forwarding.Mirrors {
		cluster, ok := x.router.clusters.Get(policy.Cluster(x.req))
		if !ok {
			continue
		}
		m := &mirror{req: policy.Copy(x.req), cluster: cluster, timeout: x.plan.route}
		if x.req.Body == nil {
			m.bodyEnded(io.EOF)
		} else {
			if tee == nil {
				tee = replay.NewTee(x.req.Body)
			}
			branch := tee.Branch(x.forwarding.BufferLimit(x.req), m.bodyEnded)
			m.req.Body = branch
			_ = m.req.Watch(branch) // Nothing can have cancelled the copy yet.
		}
		go m.send(x.router, x.selection)
	}
	if tee == nil {
		return x.run()
	}
	if cause := x.req.Watch(tee); cause != nil {
		tee.Abort(cause)
	}
	x.req.Body = tee
	resp, err := x.run()
	if err == nil && resp.Local {
		tee.Drain()
	}
	return resp, err
}

// mirror is a copy of a request. The circuit breakers of its cluster bound how many there are.
type mirror struct {
	req     *message.Request
	cluster extension.Cluster
	timeout time.Duration
}

func (m *mirror) bodyEnded(how error) {
	if bodyedit.IsEnd(how) {
		m.req.Info.RequestEnded.Store(true)
		startRouteTimeout(m.req, m.timeout, time.Now())
		return
	}
	if errors.Is(how, replay.ErrFellBehind) {
		m.cluster.Count(extension.RetryAbandoned)
	}
	m.req.Cancel(how)
}

// send leaves out the router's upstream filters, which may add the original's credential.
func (m *mirror) send(r *router, original extension.Selection) {
	defer context.AfterFunc(r.serving, func() { m.req.Cancel(message.ErrExchangeOver) })()
	defer m.req.Cancel(message.ErrExchangeOver)
	defer r.panics.Recover(m.req.Cancel)
	resp, err := m.cluster.Send(m.req, extension.SendOptions{Selection: extension.Selection{Subset: original.Subset}})
	if err == nil {
		// Reading to the end lets the connection be used again.
		for resp.Body != nil && err == nil {
			_, err = resp.Body.Next()
		}
		resp.Close()
	}
	if errors.Is(err, message.RouteTimeout) {
		m.cluster.Count(extension.RouteTimedOut)
	}
}

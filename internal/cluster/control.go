package cluster

import (
	"context"
	"fmt"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/warmup"
)

// Handler implements [extension.Clusters].
func (m *Manager) Handler(name string) message.Handler {
	return message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		c, err := m.awaitArrival(req, name)
		if err != nil {
			return nil, err
		}
		if err := c.awaitWarm(req); err != nil {
			return nil, err
		}
		e, err := c.pick(req, req.Info, req)
		if err != nil {
			return nil, err
		}
		if req.Scheme == "" {
			req.Scheme = e.socket.scheme()
		}
		return c.sendTo(e, req, extension.SendOptions{})
	})
}

func (m *Manager) awaitArrival(req *message.Request, name string) (*Cluster, error) {
	for {
		arrival := *m.arrival.Load()
		if c := m.inService(name); c != nil {
			return c, nil
		}
		if !m.allowLate && !m.isDeclared(name) {
			return nil, fmt.Errorf("there is no cluster named %q", name)
		}
		select {
		case <-arrival:
		case <-req.Context().Done():
			return nil, fmt.Errorf("waiting for cluster %q: %w", name, context.Cause(req.Context()))
		}
	}
}

func (c *Cluster) awaitWarm(req *message.Request) error {
	for _, gate := range c.gates {
		if gate.IsSettled() {
			continue
		}
		if err := warmup.Wait(req.Context(), []*warmup.Gate{gate}, false); err != nil {
			return fmt.Errorf("waiting for %v: %w", gate, err)
		}
	}
	return nil
}

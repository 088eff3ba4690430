package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/warmup"
)

// Handler implements [extension.Clusters].
func (m *Manager) Handler(name string) message.Handler { return m.handler(name, false) }

// ConfidentialHandler is Handler for requests that nobody on the way may read.
func (m *Manager) ConfidentialHandler(name string) message.Handler { return m.handler(name, true) }

var errExposed = errors.New("the cluster has no TLS that verifies its server, so a secret could be read on the way; " +
	"give it a transport_socket with trusted_ca, or set connection.allow_plaintext")

// isConfidential is true for a verified peer, and for one on this machine.
func (e *endpoint) isConfidential() bool {
	if e.socket.tunnel != nil || e.socket.tls != nil && !e.socket.unverified() {
		return true
	}
	if e.internal || e.destination != nil || e.socket.parent.choose(e.proxy) != "" {
		return false
	}
	return !slices.ContainsFunc(e.location.Load().addresses, func(address net.Addr) bool {
		tcp, isTCP := address.(*net.TCPAddr)
		return address.Network() != "unix" && (!isTCP || !tcp.IP.IsLoopback())
	})
}

func (m *Manager) handler(name string, confidential bool) message.Handler {
	return message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
		c, err := m.awaitArrival(req, name)
		if err != nil {
			return nil, err
		}
		if err := c.awaitWarm(req); err != nil {
			return nil, err
		}
		for member := range c.aggregate.members() {
			if err := member.awaitWarm(req); err != nil {
				return nil, err
			}
		}
		e, err := c.pick(req, req.Info, req, extension.Selection{})
		if err != nil {
			return nil, err
		}
		if confidential && !e.isConfidential() {
			return nil, errExposed
		}
		if req.Scheme == "" {
			req.Scheme = e.socket.scheme()
		}
		return e.forward(req, extension.SendOptions{})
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

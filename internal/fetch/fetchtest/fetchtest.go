// Package fetchtest stands in for the clusters behind an identity provider.
package fetchtest

import (
	"time"

	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// Clusters are handlers by name.
type Clusters map[string]message.HandlerFunc

var _ extension.Clusters = Clusters{}

// Get finds nothing, since these clusters carry only the proxy's own requests.
func (Clusters) Get(string) (extension.Cluster, bool) { return nil, false }

// Require fails s for a name that is not in the map.
func (c Clusters) Require(s compile.Scope, name string) {
	if c[name] == nil {
		s.Failf("define it", "cluster %q is not defined", name)
	}
}

// DNSCache finds nothing, since no test of a fetch has a forward proxy.
func (Clusters) DNSCache(compile.Scope, *dfpv3.DnsCacheConfig) extension.DNSCache { return nil }

// Handler returns the named handler.
func (c Clusters) Handler(name string) message.Handler { return c[name] }

// ConfidentialHandler is Handler, since nothing leaves the process.
func (c Clusters) ConfidentialHandler(name string) message.Handler { return c[name] }

// Reply answers with a status and a body.
func Reply(status int, body string) (*message.Response, error) {
	resp := message.NewResponse(status)
	resp.Body = message.BytesBody([]byte(body))
	return resp, nil
}

// Delay waits for d, unless req is cancelled first.
func Delay(req *message.Request, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-req.Context().Done():
		return req.Err()
	}
}

// Expect is Require, as in a proxy that has no CDS.
func (c Clusters) Expect(s compile.Scope, name string) { c.Require(s, name) }

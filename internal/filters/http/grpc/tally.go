// Package grpc is the filters that understand gRPC calls: gRPC-Web, the HTTP/1 bridge, and statistics.
package grpc

import (
	"encoding/binary"
	"strconv"
	"strings"
	"sync"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// maxMethods bounds the statistics that clients can make by naming methods.
	maxMethods    = 1000
	maxMethodSize = 256
	highestStatus = 16
)

func appendFrame(dst []byte, flags byte, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(dst, flags), uint32(len(payload))), payload...)
}

type method struct{ service, name string }

func methodOf(req *message.Request) (m method, ok bool) {
	path, _ := req.SplitPath()
	m.service, m.name, _ = strings.Cut(strings.TrimPrefix(path, "/"), "/")
	return m, m.service != "" && m.name != "" && !strings.Contains(m.name, "/")
}

// methodSet admits methods until it is full.
type methodSet struct {
	mu   sync.Mutex
	seen map[method]bool
}

func (s *methodSet) admit(m method) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.seen == nil {
		s.seen = make(map[method]bool)
	}
	if !s.seen[m] && len(s.seen) < maxMethods && len(m.service)+len(m.name) <= maxMethodSize {
		// The request's whole head would otherwise be kept.
		s.seen[method{strings.Clone(m.service), strings.Clone(m.name)}] = true
	}
	return s.seen[m]
}

// callScope returns where a call is counted, which is below its cluster. It reports false if there is none.
func callScope(clusters extension.Clusters, req *message.Request, protocol string, m method, byMethod bool) (scope stats.Scope, ok bool) {
	entry, routed := req.Info.Route.(*route.Entry)
	if !routed {
		return scope, false
	}
	cluster, found := clusters.Get(entry.ClusterName(req))
	if !found {
		return scope, false
	}
	if scope = cluster.Stats().Sub(protocol); byMethod {
		scope = scope.Labelled("envoy_grpc_bridge_service", strings.Clone(m.service)).Labelled("envoy_grpc_bridge_method", strings.Clone(m.name))
	}
	return scope, true
}

// countOutcome counts the status, from the headers or else the trailers.
func countOutcome(scope stats.Scope, resp *message.Response) {
	count := func(header *message.Header) bool {
		text, found := header.Lookup("grpc-status")
		if !found {
			return false
		}
		if status, err := strconv.ParseUint(text, 10, 32); err == nil && status <= highestStatus {
			scope.Counter(strconv.FormatUint(status, 10)).Inc()
		}
		countResult(scope, text == "0")
		return true
	}
	if body := resp.Body; !count(&resp.Header) && body != nil {
		resp.Body = message.OnEnd(body, func() {
			if trailer := body.Trailer(); trailer != nil {
				count(trailer)
			}
		})
	}
}

func countResult(scope stats.Scope, succeeded bool) {
	scope.Counter("total").Inc()
	if succeeded {
		scope.Counter("success").Inc()
	} else {
		scope.Counter("failure").Inc()
	}
}

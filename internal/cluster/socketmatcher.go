package cluster

import (
	"slices"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	socketv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/transport_socket/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// socketMatcher is a compiled transport_socket_matcher.
type socketMatcher = unified.Matcher[*transportSocket]

// useMatcher has cfg choose among the sockets by name, in place of their labels. s is the cluster's position.
func (all transportSockets) useMatcher(s compile.Scope, cfg *xdsmatcherv3.Matcher, root stats.Scope) {
	named, at := all[:len(all)-1], s.Field("transport_socket_matcher")
	find := func(name string) int {
		return slices.IndexFunc(named, func(socket *transportSocket) bool { return socket.name == name })
	}
	for i, socket := range named {
		if find(socket.name) != i {
			s.Field("transport_socket_matches").Index(i).Field("name").Fail("another entry has this name", "give each a name of its own")
		}
	}
	all[len(all)-1].matcher = unified.Compile(at, cfg, unified.Place[*transportSocket]{
		Inputs: unified.Endpoint, Stats: root,
		Action: func(s compile.Scope, packed *anypb.Any) *transportSocket {
			action := new(socketv3.TransportSocketNameAction)
			if !compile.Unpack(s, packed, action) {
				return nil
			}
			if i := find(action.GetName()); i >= 0 {
				return named[i]
			}
			s.Field("name").Failf("name an entry of transport_socket_matches", "there is no transport socket named %q", action.GetName())
			return nil
		},
	})
}

// byMatcher returns nil if the cluster has no matcher.
func (all transportSockets) byMatcher(endpoint, locality metadata) *transportSocket {
	own := all[len(all)-1]
	if own.matcher == nil {
		return nil
	}
	if socket, _ := own.matcher.Match(unified.Data{EndpointMetadata: endpoint, LocalityMetadata: locality}); socket != nil {
		return socket
	}
	return own
}

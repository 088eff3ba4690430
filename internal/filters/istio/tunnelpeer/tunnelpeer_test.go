package tunnelpeer

import (
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
)

// answeringProxy is a TCP proxy whose tunnel is answered with baggage.
type answeringProxy struct{}

func (answeringProxy) Serve(conn *message.Conn) {
	var answer message.Header
	answer.Add("baggage", "k8s.pod.name=far")
	if conn.OnUpstream != nil {
		conn.OnUpstream(&message.Info{Conn: conn}, answer)
	}
}

func TestAConnectionsMetadataDisablesDiscovery(t *testing.T) {
	for disabled, want := range map[bool]string{false: "type=pod,workload=far", true: ""} {
		conn := &message.Conn{Caller: new(message.LateState), Metadata: map[string]*structpb.Struct{
			"istio.peer_metadata": {Fields: map[string]*structpb.Value{"disable_baggage_discovery": structpb.NewBoolValue(disabled)}},
		}}
		new(listenerFilter).Serve(conn, answeringProxy{})
		if got, _ := conn.Caller.Load().Lookup(peer.UpstreamKey); got != want {
			t.Errorf("disabled = %v: the upstream is %q, want %q", disabled, got, want)
		}
	}
}

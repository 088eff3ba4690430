package message

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"
)

func TestCloneOfInfoIsWholeAndApart(t *testing.T) {
	info := &Info{
		Start: time.Now(), Protocol: HTTP2, Conn: new(Conn), ClientIP: netip.IPv6Loopback(), Internal: true,
		StatedScheme: true, SchemeFollowsUpstream: true, HealthCheck: true, BufferLimit: 1, Route: struct{ Route }{},
		Upstream: UpstreamInfo{Attempts: 1}, Flags: NoRouteFound, Details: "d", State: State{{Key: "k"}},
		Preferred: new(PreferredHost), Trace: struct{ Trace }{}, ALPN: new(ALPNOverride),
	}
	info.BytesReceived.Store(1)
	info.BytesSent.Store(1)
	info.RequestEnded.Store(true)
	info.SetMetadata("space", "key", structpb.NewBoolValue(true))

	info.VirtualCluster, info.RequestDuration = "v", &info.BytesSent
	clone := info.Clone()
	fields := reflect.ValueOf(clone).Elem()
	for i := range fields.NumField() {
		if name := fields.Type().Field(i).Name; fields.Field(i).IsZero() && name != "Routes" && name != "Observers" {
			t.Errorf("the clone lacks %s; copy it in Clone, and set it in this test", name)
		}
	}
	clone.SetMetadata("space", "key", structpb.NewBoolValue(false))
	clone.Preferred.Missing = true
	if !info.Metadata["space"].GetFields()["key"].GetBoolValue() || info.Preferred.Missing {
		t.Error("a change to the clone reached the original")
	}
}

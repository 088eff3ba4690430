package listener

import (
	"slices"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
)

// Dump returns the listeners' part of /config_dump, not yet redacted.
func (m *Manager) Dump() *adminv3.ListenersConfigDump {
	dump := &adminv3.ListenersConfigDump{}
	m.update(func() {
		dump.VersionInfo = m.set.Version()
		for _, e := range m.set.Entries() {
			if e.Static && e.Active != nil {
				dump.StaticListeners = append(dump.StaticListeners, &adminv3.ListenersConfigDump_StaticListener{
					Listener: compile.Pack(e.Active.Config), LastUpdated: timestamppb.New(e.Active.Updated),
				})
				continue
			}
			dump.DynamicListeners = append(dump.DynamicListeners, &adminv3.ListenersConfigDump_DynamicListener{
				Name: e.Name, ActiveState: dumpState(e.Active), WarmingState: dumpState(e.Warming), ErrorState: e.Failure.Dump(),
			})
		}
		for l := range m.retiring {
			i := slices.IndexFunc(dump.DynamicListeners, func(d *adminv3.ListenersConfigDump_DynamicListener) bool { return d.GetName() == l.name })
			if i < 0 {
				i, dump.DynamicListeners = len(dump.DynamicListeners), append(dump.DynamicListeners, &adminv3.ListenersConfigDump_DynamicListener{Name: l.name})
			}
			dump.DynamicListeners[i].DrainingState = dumpState(l.version)
		}
	})
	return dump
}

func dumpState(v *version) *adminv3.ListenersConfigDump_DynamicListenerState {
	if v == nil {
		return nil
	}
	return &adminv3.ListenersConfigDump_DynamicListenerState{
		VersionInfo: v.Info, Listener: compile.Pack(v.Config), LastUpdated: timestamppb.New(v.Updated),
	}
}

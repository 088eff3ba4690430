package staging

import (
	"slices"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
)

// Entry is all that stands under one name. Each pointer may be nil.
type Entry[Config proto.Message, Compiled any] struct {
	Name            string
	Static          bool
	Active, Warming *Version[Config, Compiled]
	// Failure is the latest update, if that was refused.
	Failure *Failure[Config]

	// stopWaiting is set along with Warming.
	stopWaiting func()
}

// Version is one accepted form of a resource.
type Version[Config proto.Message, Compiled any] struct {
	Config   Config
	Compiled Compiled
	Resource *compile.Resource
	// Info is the control plane's name for the version.
	Info string
	// Static is true if a reload brought it, and no control plane.
	Static  bool
	Updated time.Time
}

// Failure is a refused form of a resource.
type Failure[Config proto.Message] struct {
	Config        Config
	Info, Details string
	At            time.Time
}

// Versions returns those of the entry that exist, the newer first.
func (e *Entry[Config, Compiled]) Versions() []*Version[Config, Compiled] {
	if e == nil {
		return nil
	}
	return slices.DeleteFunc([]*Version[Config, Compiled]{e.Warming, e.Active}, func(v *Version[Config, Compiled]) bool { return v == nil })
}

// Dump returns the failure, which may be nil, as /config_dump shows it.
func (f *Failure[Config]) Dump() *adminv3.UpdateFailureState {
	if f == nil {
		return nil
	}
	return &adminv3.UpdateFailureState{
		FailedConfiguration: compile.Pack(f.Config), VersionInfo: f.Info, Details: f.Details, LastUpdateAttempt: timestamppb.New(f.At),
	}
}

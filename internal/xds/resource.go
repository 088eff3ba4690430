package xds

import (
	"cmp"
	"fmt"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// Type is a kind of resource.
type Type struct {
	// Prototype is any message of the kind.
	Prototype proto.Message
	// Name returns the name of such a message.
	Name func(proto.Message) string
	// StreamMethod is the full name of the kind's own state-of-the-world gRPC method.
	StreamMethod string
}

func (t Type) url() string { return "type.googleapis.com/" + string(proto.MessageName(t.Prototype)) }

// Resource is one decoded resource.
type Resource struct {
	Name    string
	Message proto.Message
	// TTL is nil if the resource never expires.
	TTL *time.Duration
}

// decode unpacks a response's resources. A heartbeat comes out without a Message.
func (t Type) decode(resp *discoveryv3.DiscoveryResponse) ([]Resource, error) {
	if url := resp.GetTypeUrl(); url != "" && url != t.url() {
		return nil, fmt.Errorf("the response is of type %q; send %s", url, t.url())
	}
	resources := make([]Resource, len(resp.GetResources()))
	for i, packed := range resp.GetResources() {
		var err error
		if resources[i], err = t.unpack(packed); err != nil {
			return nil, fmt.Errorf("resources[%d]: %w", i, err)
		}
	}
	return resources, nil
}

func (t Type) unpack(packed *anypb.Any) (Resource, error) {
	var resource Resource
	if wrapper := new(discoveryv3.Resource); packed.MessageIs(wrapper) {
		if err := packed.UnmarshalTo(wrapper); err != nil {
			return resource, fmt.Errorf("the Resource wrapper is damaged: %w", err)
		}
		resource.Name = cmp.Or(wrapper.GetName(), wrapper.GetResourceName().GetName())
		if ttl := wrapper.GetTtl(); ttl != nil {
			resource.TTL = new(ttl.AsDuration())
		}
		// Some servers leave the type on a heartbeat's empty body.
		if packed = wrapper.GetResource(); len(packed.GetValue()) == 0 {
			return resource, nil
		}
	}
	if !packed.MessageIs(t.Prototype) {
		return resource, fmt.Errorf("its type is %q; send %s", packed.GetTypeUrl(), t.url())
	}
	resource.Message = t.Prototype.ProtoReflect().New().Interface()
	if err := packed.UnmarshalTo(resource.Message); err != nil {
		return resource, fmt.Errorf("it is not a valid %s: %w", proto.MessageName(t.Prototype), err)
	}
	resource.Name = cmp.Or(resource.Name, t.Name(resource.Message))
	return resource, nil
}

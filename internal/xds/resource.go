package xds

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

// Update is what a source has changed, alike for every protocol.
type Update struct {
	Version string
	// Changed may hold resources that are as they were.
	Changed []Resource
	// Removed may name resources that the consumer never accepted.
	Removed []string
	// Expired is true if the removals are those of a time to live.
	Expired bool
}

// Resource is one decoded resource.
type Resource struct {
	Name, Version string
	// Message is shared among consumers, and must not be changed. In Envoy's types, its Anys
	// have one fixed encoding, so that proto.Equal tells whether it has changed.
	Message proto.Message
	// TTL is nil if the resource never expires.
	TTL *time.Duration
	// Aliases are other names that it answers for.
	Aliases []string
	// Err is why a resource of a [ForeignType] is unusable. Message is then empty.
	Err error
}

// response is what a server sent, in any protocol.
type response struct {
	typeURL, version, nonce string
	// incremental is true if what is left out is unchanged, whatever its type.
	incremental bool
	// resources has heartbeats too, which have no Message.
	resources []Resource
	removed   []string
	// err is why the response could not be decoded, which rejects all of it.
	err error
}

// decodeState decodes a state-of-the-world response that is to be of type t.
func (t Type) decodeState(resp *discoveryv3.DiscoveryResponse) *response {
	decoded := &response{typeURL: resp.GetTypeUrl(), version: resp.GetVersionInfo(), nonce: resp.GetNonce()}
	decoded.err = t.fill(decoded, len(resp.GetResources()), func(i int) (*discoveryv3.Resource, error) {
		packed, wrapper := resp.GetResources()[i], new(discoveryv3.Resource)
		if !packed.MessageIs(wrapper) {
			wrapper.Resource = packed
		} else if err := packed.UnmarshalTo(wrapper); err != nil {
			return nil, fmt.Errorf("the Resource wrapper is damaged: %w", err)
		}
		wrapper.Version = resp.GetVersionInfo()
		return wrapper, nil
	})
	return decoded
}

// decodeDelta decodes a delta response that is to be of type t.
func (t Type) decodeDelta(resp *discoveryv3.DeltaDiscoveryResponse) *response {
	decoded := &response{
		typeURL: resp.GetTypeUrl(), version: resp.GetSystemVersionInfo(), nonce: resp.GetNonce(),
		incremental: true, removed: resp.GetRemovedResources(),
	}
	for _, name := range resp.GetRemovedResourceNames() {
		decoded.removed = append(decoded.removed, name.GetName())
	}
	decoded.err = t.fill(decoded, len(resp.GetResources()), func(i int) (*discoveryv3.Resource, error) {
		return resp.GetResources()[i], nil
	})
	return decoded
}

// fill gives resp its n resources.
func (t Type) fill(resp *response, n int, wrapped func(i int) (*discoveryv3.Resource, error)) error {
	if t == (Type{}) {
		return errors.New("the type is unknown")
	}
	if resp.typeURL != "" && resp.typeURL != t.URL() {
		return fmt.Errorf("the response is of type %q; send %s", resp.typeURL, t.URL())
	}
	resp.resources = make([]Resource, n)
	for i := range n {
		wrapper, err := wrapped(i)
		if err == nil {
			resp.resources[i], err = t.unwrap(wrapper)
		}
		if err != nil {
			return fmt.Errorf("resources[%d]: %w", i, err)
		}
	}
	if t.foreign() {
		t.markDuplicates(resp)
		return nil
	}
	return resp.refuseDuplicates()
}

func (t Type) unwrap(wrapper *discoveryv3.Resource) (Resource, error) {
	resource := Resource{Name: cmp.Or(wrapper.GetName(), wrapper.GetResourceName().GetName()), Version: wrapper.GetVersion(), Aliases: wrapper.GetAliases()}
	if ttl := wrapper.GetTtl(); ttl != nil {
		resource.TTL = new(ttl.AsDuration())
	}
	// Some servers leave the type on a heartbeat's empty body.
	if resource.Name != "" && len(wrapper.GetResource().GetValue()) == 0 {
		return resource, nil
	}
	if t.foreign() {
		resource.Message, resource.Err = t.unpackForeign(wrapper.GetResource())
		return resource, nil
	}
	var err error
	if resource.Message, err = t.unpack(wrapper.GetResource()); err == nil {
		resource.Name = cmp.Or(resource.Name, nameOf(resource.Message))
	}
	return resource, err
}

func (t Type) unpack(packed *anypb.Any) (proto.Message, error) {
	if !packed.MessageIs(t.prototype) {
		return nil, fmt.Errorf("its type is %q; send %s", packed.GetTypeUrl(), t.URL())
	}
	msg := t.prototype.ProtoReflect().New().Interface()
	if err := packed.UnmarshalTo(msg); err != nil {
		return nil, fmt.Errorf("it is not a valid %s: %w", proto.MessageName(t.prototype), err)
	}
	if err := document.UnwrapTypedStructsOf(packed.GetValue(), msg); err != nil {
		return nil, fmt.Errorf("%s %q: %w", t.noun, nameOf(msg), err)
	}
	compile.CanonicaliseDecoded(packed.GetValue(), msg)
	return msg, nil
}

func (resp *response) refuseDuplicates() error {
	names := make([]string, 0, len(resp.resources)+len(resp.removed))
	for _, resource := range resp.resources {
		names = append(names, resource.Name)
	}
	seen := make(map[string]bool, cap(names))
	for _, name := range append(names, resp.removed...) {
		if seen[name] {
			return fmt.Errorf("resource %q is given twice; send it once", name)
		}
		seen[name] = true
	}
	return nil
}

// onlyHeartbeats reports whether resp says nothing of the resources that it leaves out.
func (resp *response) onlyHeartbeats() bool {
	for _, resource := range resp.resources {
		if resource.Message != nil {
			return false
		}
	}
	return len(resp.resources) > 0
}

package follow

import (
	"errors"
	"fmt"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/xds"
)

// load applies a document in the format of ztunnel's LOCAL_XDS, as a control plane's one update.
func (m *Mesh) load(s compile.Scope, text []byte) {
	const fix = "write workloads, services and policies as ztunnel's LOCAL_XDS has them"
	var file struct {
		Workloads []localWorkload
		Services  []localService
		Policies  []localPolicy
	}
	if err := document.UnmarshalStrict(text, &file); err != nil {
		s.Fail(err.Error(), fix)
		return
	}
	if file.Workloads == nil && document.IsBlank(text) {
		// With no workloads, what a cut-off file once sent through tunnels would go in plaintext.
		s.Fail("it is empty", fix+", or {} for none")
		return
	}
	var addresses, policies xds.Update
	add := func(update *xds.Update, seen map[string]bool, r xds.Resource) {
		if seen[r.Name] {
			r.Err = errors.New("it is given twice")
		}
		seen[r.Name], update.Changed = true, append(update.Changed, r)
	}
	addressNames, policyNames := make(map[string]bool), make(map[string]bool)
	for _, w := range file.Workloads {
		var c converter
		msg := &workloadpb.Address{Type: &workloadpb.Address_Workload{Workload: c.workload(w)}}
		add(&addresses, addressNames, xds.Resource{Name: msg.ResourceName(), Message: msg, Err: c.err})
	}
	for _, service := range file.Services {
		var c converter
		msg := &workloadpb.Address{Type: &workloadpb.Address_Service{Service: c.service(service)}}
		add(&addresses, addressNames, xds.Resource{Name: msg.ResourceName(), Message: msg, Err: c.err})
	}
	for _, p := range file.Policies {
		var c converter
		msg := c.policy(p)
		add(&policies, policyNames, xds.Resource{Name: msg.ResourceName(), Message: msg, Err: c.err})
	}
	if err := errors.Join(m.addresses.Apply(addresses), m.authorizations.Apply(policies)); err != nil {
		s.Fail(err.Error(), fix)
	}
}

// converter turns one entry into its message, and keeps the first fault.
type converter struct{ err error }

func (c *converter) fail(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

// enum returns the place of a word among the values of a field, or zero if it is left out.
func enum[Enum ~int32](c *converter, field, word string, words ...string) Enum {
	for i, known := range words {
		if word == known || word == "" {
			return Enum(i)
		}
	}
	c.fail("%s is %q, and not one of %q", field, word, words)
	return 0
}

func each[In, Out any](in []In, convert func(In) Out) (out []Out) {
	for _, element := range in {
		out = append(out, convert(element))
	}
	return out
}

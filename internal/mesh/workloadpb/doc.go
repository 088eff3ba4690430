// Package workloadpb has the messages of Istio's workload and authorization APIs. They
// match Istio's on the wire, under names of our own, so that a program can link both.
package workloadpb

// The type URLs under which a control plane sends the messages.
const (
	AddressURL       = "type.googleapis.com/istio.workload.Address"
	WorkloadURL      = "type.googleapis.com/istio.workload.Workload"
	AuthorizationURL = "type.googleapis.com/istio.security.Authorization"
)

// ResourceName returns the name that a control plane gives the workload or service.
func (a *Address) ResourceName() string {
	if service := a.GetService(); service != nil {
		return service.GetNamespace() + "/" + service.GetHostname()
	}
	return a.GetWorkload().GetUid()
}

// ResourceName returns the name that a control plane gives the policy, and that workloads list it by.
func (a *Authorization) ResourceName() string { return a.GetNamespace() + "/" + a.GetName() }

package meshmode

import (
	"errors"
	"fmt"
)

// Role is which of Istio's proxies the process stands in for.
type Role string

// The roles. The zero value is Ztunnel.
const (
	Ztunnel  Role = "ztunnel"
	Gateway  Role = "gateway"
	Waypoint Role = "waypoint"
)

// String returns the role's name.
func (r *Role) String() string { return string(*r) }

// Type names the value in a flag's help.
func (*Role) Type() string { return "role" }

// Set takes a role's name.
func (r *Role) Set(name string) error {
	switch role := Role(name); role {
	case Ztunnel, Gateway, Waypoint:
		*r = role
		return nil
	case "sidecar":
		return errors.New("the sidecar role is not supported; keep Envoy in sidecars, or join the workload to an ambient mesh with --role ztunnel")
	}
	return fmt.Errorf("there is no such role; use %s, %s or %s", Ztunnel, Gateway, Waypoint)
}

// replacesEnvoy reports whether istiod sends the role listeners and clusters.
func (r Role) replacesEnvoy() bool { return r == Gateway || r == Waypoint }

// nodeType is istiod's name for a role that replaces Envoy.
func (r Role) nodeType() string {
	if r == Gateway {
		return "router"
	}
	return string(r)
}

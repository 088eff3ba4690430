// Package meshmode compiles the environment of ztunnel's dedicated mode, or of a gateway's or a waypoint's Pod, to a bootstrap.
package meshmode

import (
	"errors"
	"net/netip"
	"time"
)

// Host is what a bootstrap is made from.
type Host struct {
	Role Role
	// Environ is as [os.Environ] returns it.
	Environ []string
	// Addresses are those given by flag, by the [Port]'s name. They come before the variables.
	Addresses map[string]string
	// IPv6 says whether ::1 can be bound.
	IPv6  bool
	Cores int
	// IPs are the addresses at which other hosts reach this one.
	IPs []netip.Addr
}

// Plan is a bootstrap, and what the environment says of the process around it.
type Plan struct {
	// Bootstrap is YAML. It refers to secrets, and holds none.
	Bootstrap string
	// Notes tell of variables that have no effect, or not the whole of ztunnel's.
	Notes []string
	// DrainTime is how long the connections of a replaced listener may stay, and ShutdownGrace how long any may after a signal to stop.
	DrainTime, ShutdownGrace time.Duration
	// Concurrency is zero for every core.
	Concurrency int
	JSONLog     bool
}

// settings are what the bootstrap's template reads.
type settings struct {
	Workload workload
	Node     node
	Ports    ports
	Tuning   tuning
	// XDS is nil for a static mesh.
	XDS       *server
	Discovery discovery
	Identity  identity
	Token     token
	Peers     []peer
	ClusterID setting
	Mark      uint32
	IPv6      bool
	Agent     agent
}

// Compile returns the plan, or a line for each variable that is at fault.
func Compile(host Host) (Plan, error) {
	e := newEnvironment(host.Environ)
	read, file := e.ztunnelSettings, "ztunnel.yaml.tmpl"
	if host.Role.replacesEnvoy() {
		read, file = e.agentSettings, "agent.yaml.tmpl"
	}
	s, plan := read(host)
	plan.JSONLog = e.text("LOG_FORMAT") == "json"
	e.noteUnknown()
	if err := errors.Join(e.problems...); err != nil {
		return Plan{}, err
	}
	var err error
	plan.Notes = e.notes
	plan.Bootstrap, err = s.render(file)
	return plan, err
}

func (e *environment) ztunnelSettings(host Host) (settings, Plan) {
	e.passOverUnused()
	proxy := e.proxyConfig()
	s := settings{
		Workload: e.workload(), Tuning: e.tuning(), Mark: e.number("PACKET_MARK", 0, 1<<32-1),
		ClusterID: e.first("ISTIO_META_CLUSTER_ID", "CLUSTER_ID").or("Kubernetes"), IPv6: e.boolean("IPV6_ENABLED", true),
	}
	s.Node = e.node(s.Workload, proxy)
	s.Ports = e.ports(host, proxy, s.IPv6)
	s.XDS, s.Discovery = e.discovery(proxy, s.Workload, s.Ports)
	s.Identity = e.identity(s.Workload, e.first("CA_ADDRESS"))
	s.Token = e.token(s.Identity, s.XDS)
	s.Peers = e.outsidePeers(s.Token, s.Mark)
	drain := e.drainTime()
	return s, Plan{DrainTime: drain, ShutdownGrace: drain, Concurrency: e.concurrency(proxy, host.Cores)}
}

package report

import (
	"cmp"

	"github.com/sendling/sendling/internal/mesh/directory"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Flag is ztunnel's response_flags. The zero value is no failure.
type Flag string

// The flags in use.
const (
	Denied        Flag = "DENY"
	ConnectFailed Flag = "CONNECT"
	TLSFailed     Flag = "TLS_FAILURE"
	IdentityError Flag = "IDENTITY_ERROR"
	Revoked       Flag = "CERT_REVOKED"
)

// Peer is one end of a connection. What is unknown is empty.
type Peer struct {
	Workload, Namespace, Principal string
	App, Version                   string
	Cluster, Region, Zone          string
}

// PeerOf describes a workload, which may be nil.
func PeerOf(w *directory.Workload) Peer {
	if w == nil {
		return Peer{}
	}
	return Peer{
		Workload: w.Owner, Namespace: w.Namespace, Principal: w.Identity, App: w.CanonicalName, Version: w.CanonicalRevision,
		Cluster: w.Cluster, Region: w.Region, Zone: w.Zone,
	}
}

// Labels are what tells one series from another.
type Labels struct {
	// Inbound is true if the destination is our workload.
	Inbound, MutualTLS  bool
	Source, Destination Peer

	serviceHost, serviceName, serviceNamespace string
	flag                                       Flag
}

// SetService records the service that was addressed, if it is not nil.
func (l *Labels) SetService(s *directory.Service) {
	if s != nil {
		l.serviceHost, l.serviceName, l.serviceNamespace = s.Hostname, s.Name, s.Namespace
	}
}

const unknown = "unknown"

func (l *Labels) list() (list []stats.Label) {
	add := func(name, value string) {
		list = append(list, stats.Label{Name: name, Value: cmp.Or(value, unknown)})
	}
	addPeer := func(prefix string, p Peer) {
		add(prefix+"workload", p.Workload)
		add(prefix+"workload_namespace", p.Namespace)
		add(prefix+"principal", p.Principal)
		add(prefix+"app", p.App)
		add(prefix+"version", p.Version)
		add(prefix+"canonical_service", p.App)
		add(prefix+"canonical_revision", p.Version)
		add(prefix+"cluster", p.Cluster)
		if p.Region != "" {
			add(prefix+"region", p.Region)
		}
		if p.Zone != "" {
			add(prefix+"zone", p.Zone)
		}
	}
	reporter, security := "source", unknown
	if l.Inbound {
		reporter = "destination"
	}
	if l.MutualTLS {
		security = "mutual_tls"
	}
	add("reporter", reporter)
	addPeer("source_", l.Source)
	addPeer("destination_", l.Destination)
	add("destination_service", l.serviceHost)
	add("destination_service_name", l.serviceName)
	add("destination_service_namespace", l.serviceNamespace)
	add("request_protocol", "tcp")
	add("connection_security_policy", security)
	add("response_flags", cmp.Or(string(l.flag), "-"))
	return list
}

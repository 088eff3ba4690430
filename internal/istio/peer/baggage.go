package peer

import (
	"cmp"
	"strings"
)

// FromBaggage reads a baggage header, and skips the members that are not Istio's.
func FromBaggage(header string) (p Peer) {
	for member := range strings.SplitSeq(header, ",") {
		member, _, _ = strings.Cut(member, ";")
		key, value, _ := strings.Cut(member, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch key {
		case "k8s.deployment.name", "k8s.pod.name", "k8s.job.name", "k8s.cronjob.name":
			p.Type, p.Workload = key[len("k8s."):len(key)-len(".name")], value
		case "k8s.instance.name":
			p.Name = value
		case "k8s.cluster.name":
			p.Cluster = value
		case "k8s.namespace.name":
			p.Namespace = value
		case "service.name":
			p.Service = value
		case "service.version":
			p.Revision = value
		case "app.name":
			p.App = value
		case "app.version":
			p.Version = value
		case "cloud.region":
			p.Region = value
		case "cloud.availability_zone":
			p.Zone = value
		}
	}
	p.Service, p.App = cmp.Or(p.Service, p.App), cmp.Or(p.App, p.Service)
	p.Revision, p.Version = cmp.Or(p.Revision, p.Version), cmp.Or(p.Version, p.Revision)
	return p
}

// Baggage is the reverse of [FromBaggage]. It is safe to send as a header.
func (p *Peer) Baggage() string {
	var members []string
	add := func(key, value string) {
		if value != "" && isPlain(value) {
			members = append(members, key+"="+value)
		}
	}
	add("k8s."+cmp.Or(p.Type, "pod")+".name", p.Workload)
	if add("service.name", p.Service); p.App != p.Service {
		add("app.name", p.App)
	}
	if add("service.version", p.Revision); p.Version != p.Revision {
		add("app.version", p.Version)
	}
	add("k8s.namespace.name", p.Namespace)
	add("k8s.cluster.name", p.Cluster)
	add("k8s.instance.name", p.Name)
	add("cloud.region", p.Region)
	add("cloud.availability_zone", p.Zone)
	return strings.Join(members, ",")
}

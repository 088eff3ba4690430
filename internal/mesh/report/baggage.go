package report

import (
	"cmp"
	"net/url"
	"strings"

	"github.com/sendling/sendling/internal/mesh/directory"
)

// maxBaggageValue is the longest name that Kubernetes allows.
const maxBaggageValue = 253

// Baggage returns the header by which a workload describes itself to its peers.
func Baggage(w *directory.Workload) string {
	var members []string
	for _, member := range [...][2]string{
		{"k8s.cluster.name", w.Cluster},
		{"k8s.namespace.name", w.Namespace},
		{"k8s." + cmp.Or(w.OwnerKind, "deployment") + ".name", w.Owner},
		{"service.name", w.CanonicalName},
		{"service.version", w.CanonicalRevision},
		{"cloud.region", w.Region},
		{"cloud.availability_zone", w.Zone},
	} {
		if member[1] != "" {
			members = append(members, member[0]+"="+url.PathEscape(member[1]))
		}
	}
	return strings.Join(members, ",")
}

// ParseBaggage returns what a peer says of itself, which proves nothing. It reads the header as
// ztunnel does. Istio's filters read more keys and decode nothing: see internal/istio/peer.
func ParseBaggage(header string) (p Peer) {
	for member := range strings.SplitSeq(header, ",") {
		member, _, _ = strings.Cut(member, ";")
		key, escaped, _ := strings.Cut(member, "=")
		value, err := url.PathUnescape(strings.TrimSpace(escaped))
		if err != nil || len(value) > maxBaggageValue {
			continue
		}
		// A series must not keep the whole header block alive.
		value = strings.Clone(value)
		switch strings.TrimSpace(key) {
		case "k8s.cluster.name":
			p.Cluster = value
		case "k8s.namespace.name":
			p.Namespace = value
		case "k8s.deployment.name", "k8s.cronjob.name", "k8s.pod.name", "k8s.job.name":
			p.Workload = value
		case "service.name":
			p.App = value
		case "service.version":
			p.Version = value
		case "cloud.region":
			p.Region = value
		case "cloud.availability_zone":
			p.Zone = value
		}
	}
	return p
}

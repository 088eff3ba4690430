package peer

import (
	"cmp"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

const (
	serviceLabel  = "service.istio.io/canonical-name"
	revisionLabel = "service.istio.io/canonical-revision"
	ownerPrefix   = "kubernetes://apis/apps/v1/namespaces/"
)

// Local returns the proxy's own workload, with those of its labels that are listed.
func Local(node *corev3.Node, labels ...string) Peer {
	p := FromStruct(node.GetMetadata(), labels)
	p.Region, p.Zone = cmp.Or(p.Region, node.GetLocality().GetRegion()), cmp.Or(p.Zone, node.GetLocality().GetZone())
	return p
}

// FromStruct reads a node's metadata, which is also the form that peers exchange. It keeps the labels that are listed.
func FromStruct(metadata *structpb.Struct, labels []string) Peer {
	fields := metadata.GetFields()
	all := fields["LABELS"].GetStructValue().GetFields()
	p := Peer{
		Workload:  fields["WORKLOAD_NAME"].GetStringValue(),
		Name:      fields["NAME"].GetStringValue(),
		Cluster:   fields["CLUSTER_ID"].GetStringValue(),
		Namespace: fields["NAMESPACE"].GetStringValue(),
		Identity:  fields["IDENTITY"].GetStringValue(),
		Region:    fields["REGION"].GetStringValue(),
		Zone:      fields["AVAILABILITY_ZONE"].GetStringValue(),
		Service:   all[serviceLabel].GetStringValue(),
		Revision:  all[revisionLabel].GetStringValue(),
		App:       cmp.Or(all["app.kubernetes.io/name"].GetStringValue(), all["app"].GetStringValue()),
		Version:   cmp.Or(all["app.kubernetes.io/version"].GetStringValue(), all["version"].GetStringValue()),
	}
	// An owner ends as in /deployments/NAME.
	if kind, ok := strings.CutSuffix(fields["OWNER"].GetStringValue(), "s/"+p.Workload); ok {
		if kind = kind[strings.LastIndexByte(kind, '/')+1:]; isType(kind) {
			p.Type = kind
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(labels))) {
		if value, ok := all[name]; ok {
			p.addLabel(name, value.GetStringValue())
		}
	}
	return p
}

func isType(name string) bool {
	return name == "pod" || name == "deployment" || name == "job" || name == "cronjob"
}

// Struct is the reverse of [FromStruct].
func (p *Peer) Struct() *structpb.Struct {
	labels := map[string]string{serviceLabel: p.Service, revisionLabel: p.Revision, "app": p.App, "version": p.Version}
	for name, value := range p.Labels() {
		labels[name] = value
	}
	fields := map[string]string{
		"WORKLOAD_NAME": p.Workload, "NAME": p.Name, "CLUSTER_ID": p.Cluster, "NAMESPACE": p.Namespace,
		"IDENTITY": p.Identity, "REGION": p.Region, "AVAILABILITY_ZONE": p.Zone,
	}
	if p.Type != "" {
		fields["OWNER"] = ownerPrefix + p.Namespace + "/" + p.Type + "s/" + p.Workload
	}
	metadata := structOf(fields)
	metadata.Fields["LABELS"] = structpb.NewStructValue(structOf(labels))
	return metadata
}

func structOf(values map[string]string) *structpb.Struct {
	s := &structpb.Struct{Fields: make(map[string]*structpb.Value, len(values))}
	for name, value := range values {
		if value != "" {
			s.Fields[name] = structpb.NewStringValue(value)
		}
	}
	return s
}

// FromEndpoint reads what istiod says of an endpoint in its filter_metadata, and reports whether it says anything.
func FromEndpoint(metadata map[string]*structpb.Struct) (p Peer, ok bool) {
	rest := metadata["istio"].GetFields()["workload"].GetStringValue()
	if strings.Count(rest, ";") < 4 {
		return p, false
	}
	for _, field := range [...]*string{&p.Workload, &p.Namespace, &p.Service, &p.Revision, &p.Cluster} {
		*field, rest, _ = strings.Cut(rest, ";")
	}
	return p, true
}

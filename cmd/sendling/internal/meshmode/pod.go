package meshmode

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const (
	labelsFile, annotationsFile = "./etc/istio/pod/labels", "./etc/istio/pod/annotations"
	labelsVariable              = "ISTIO_METAJSON_LABELS"
	// istioVersion is the one whose configuration we are tested with. Without any, istiod would send its newest.
	istioVersion = "1.32.0"
)

// pod is what Kubernetes tells a gateway or a waypoint about itself.
type pod struct {
	workload
	labels, annotations map[string]string
	// staticLabels are those that the Pod itself lacks.
	staticLabels map[string]string
}

func (e *environment) pod() pod {
	need := func(field string, names ...string) string {
		given := e.first(names...)
		if given.Value == "" {
			e.fail(given.Name, "it is not set", "give it the Pod's "+field)
		}
		return given.Value
	}
	p := pod{
		workload: workload{
			Name: need("metadata.name", "POD_NAME"), Namespace: need("metadata.namespace", "POD_NAMESPACE"),
			ServiceAccount: need("spec.serviceAccountName", "ISTIO_META_SERVICE_ACCOUNT", "SERVICE_ACCOUNT"), IP: need("status.podIP", "INSTANCE_IP"),
		},
		labels: make(map[string]string), annotations: e.downwardFile(annotationsFile),
	}
	if ip, err := netip.ParseAddr(p.IP); p.IP != "" && (err != nil || ip.Zone() != "") {
		e.fail("INSTANCE_IP", "this is not an IP address", "give it the Pod's status.podIP")
	}
	if text := e.text(labelsVariable); text != "" && json.Unmarshal([]byte(text), &p.staticLabels) != nil {
		e.fail(labelsVariable, "this is not a JSON object of strings", `write it like {"app": "gateway"}`)
	}
	maps.Copy(p.labels, p.staticLabels)
	maps.Copy(p.labels, e.downwardFile(labelsFile))
	delete(p.labels, "pod-template-hash")
	// It is a second copy of the Pod, with all of its variables.
	delete(p.annotations, "kubectl.kubernetes.io/last-applied-configuration")
	return p
}

// downwardFile reads the lines key="value" of the downward API. A missing file has none.
func (e *environment) downwardFile(path string) map[string]string {
	pairs := make(map[string]string)
	for i, line := range strings.Split(e.optionalFile(path).Value, "\n") {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		key, quoted, _ := strings.Cut(line, "=")
		var err error
		if pairs[key], err = strconv.Unquote(quoted); err != nil {
			e.fail(path, fmt.Sprintf(`line %d is not of the form key="value"`, i+1), "mount it from a downwardAPI volume")
		}
	}
	return pairs
}

type locality struct{ Region, Zone, SubZone string }

// locality is empty unless a label gives it. istiod then goes by the Pod's node.
func (p pod) locality() locality {
	label := cmp.Or(p.labels["topology.istio.io/locality"], p.labels["istio-locality"])
	if !strings.Contains(label, "/") {
		label = strings.ReplaceAll(label, ".", "/")
	}
	parts := append(strings.Split(label, "/"), "", "")
	return locality{parts[0], parts[1], parts[2]}
}

// textMetadata lays ISTIO_META_* over those of proxyMetadata.
func (e *environment) textMetadata(configured map[string]string) map[string]string {
	const prefix = "ISTIO_META_"
	metadata := map[string]string{"ISTIO_VERSION": istioVersion}
	for name, value := range configured {
		metadata[strings.TrimPrefix(name, prefix)] = value
	}
	for _, name := range e.withPrefix(prefix) {
		metadata[name[len(prefix):]] = e.text(name)
	}
	return metadata
}

func (e *environment) podNode(host Host, p pod, proxy podProxyConfig, text map[string]string) node {
	service := cmp.Or(p.labels["service.istio.io/canonical-name"], p.labels["app.kubernetes.io/name"], p.labels["app"], text["WORKLOAD_NAME"], p.Name)
	n := node{
		ID:      fmt.Sprintf("%s~%s~%s.%s~%[4]s.svc.%s", host.Role.nodeType(), p.IP, p.Name, p.Namespace, cmp.Or(e.text("CLUSTER_DOMAIN"), "cluster.local")),
		Cluster: service + "." + p.Namespace, Metadata: make(map[string]string),
	}
	if proxy.ServiceCluster != "" && proxy.ServiceCluster != "istio-proxy" {
		n.Cluster = proxy.ServiceCluster
	}
	for key, value := range text {
		n.Metadata[key] = quote(value)
	}
	// Unlike ztunnel, pilot-agent takes the members of each for keys of the metadata.
	for _, name := range slices.DeleteFunc(e.withPrefix("ISTIO_METAJSON_"), func(name string) bool { return name == labelsVariable }) {
		var object members
		if json.Unmarshal([]byte(e.text(name)), &object) != nil {
			e.fail(name, "this is not a JSON object", "write one, or use ISTIO_META_ for plain text")
		}
		for key, value := range object {
			n.Metadata[key] = oneLine(value)
		}
	}
	// istiod tells from these which address families the listeners need.
	ips := []string{p.IP}
	for _, ip := range host.IPs {
		if !slices.Contains(ips, ip.String()) {
			ips = append(ips, ip.String())
		}
	}
	for key, value := range map[string]string{"NAME": p.Name, "NAMESPACE": p.Namespace, "SERVICE_ACCOUNT": p.ServiceAccount, "INSTANCE_IPS": strings.Join(ips, ",")} {
		n.Metadata[key] = quote(value)
	}
	for key, pairs := range map[string]map[string]string{"LABELS": p.labels, "STATIC_LABELS": p.staticLabels, "ANNOTATIONS": p.annotations} {
		if len(pairs) > 0 {
			n.Metadata[key] = oneLine(pairs)
		}
	}
	// istiod uses the mesh's defaults only for a proxy that sends none.
	if len(proxy.whole) > 0 {
		n.Metadata["PROXY_CONFIG"] = oneLine(proxy.whole)
	}
	return n
}

// oneLine returns JSON, and so YAML. Its types hold nothing that could fail to be encoded.
func oneLine[T json.RawMessage | map[string]string | members](value T) string {
	encoded, _ := json.Marshal(value)
	return string(encoded)
}

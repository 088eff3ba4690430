package meshmode

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

type workload struct{ Namespace, Name, ServiceAccount, Node, IP string }

func (e *environment) workload() workload {
	const form = "namespace/name/service-account"
	w := workload{Node: e.text("NODE_NAME"), IP: e.text("INSTANCE_IP")}
	if ip, err := netip.ParseAddr(w.IP); w.IP != "" && (err != nil || ip.Zone() != "") {
		e.fail("INSTANCE_IP", "this is not an IP address", "give the workload's")
	}
	switch e.text("PROXY_MODE") {
	case "", "dedicated":
	case "shared":
		e.fail("PROXY_MODE", "shared mode, with one proxy for a node's Pods, is not supported",
			"set PROXY_MODE=dedicated and PROXY_WORKLOAD_INFO="+form+", or run ztunnel on the node")
		return w
	default:
		e.fail("PROXY_MODE", "there is no such mode", "write dedicated")
	}
	parts := strings.Split(e.text("PROXY_WORKLOAD_INFO"), "/")
	if len(parts) != 3 || slices.Contains(parts, "") {
		e.fail("PROXY_WORKLOAD_INFO", "no workload is named", "set it to "+form+", as in shop/vm-0/web")
		return w
	}
	w.Namespace, w.Name, w.ServiceAccount = parts[0], parts[1], parts[2]
	return w
}

// proxyConfig is the part of Istio's ProxyConfig that ztunnel reads.
type proxyConfig struct {
	DiscoveryAddress string            `yaml:"discoveryAddress"`
	AdminPort        uint16            `yaml:"proxyAdminPort"`
	StatsPort        uint16            `yaml:"statsPort"`
	Concurrency      uint16            `yaml:"concurrency"`
	Metadata         map[string]string `yaml:"proxyMetadata"`
	// The rest is for sidecars.
	Others map[string]yaml.Node `yaml:",inline"`
}

// proxyConfig lays ISTIO_META_* over PROXY_CONFIG, and that over the mesh's file.
func (e *environment) proxyConfig() proxyConfig {
	const fix = "check discoveryAddress, proxyAdminPort, statsPort, concurrency and proxyMetadata"
	var file struct {
		Default proxyConfig `yaml:"defaultConfig"`
	}
	readYAML(e, e.optionalFile(meshConfigFile), &file, fix)
	below, proxy := file.Default.Metadata, file.Default
	proxy.Metadata, proxy.Others = nil, nil
	readYAML(e, e.first("PROXY_CONFIG"), &proxy, fix)
	if len(proxy.Others) > 0 {
		e.note("PROXY_CONFIG", "as in ztunnel, these have no effect: "+printable(strings.Join(slices.Sorted(maps.Keys(proxy.Others)), ", ")))
	}
	variables := make(map[string]string)
	for _, name := range e.withPrefix("ISTIO_META_") {
		variables[name] = e.text(name)
	}
	metadata := make(map[string]string)
	for _, layer := range []map[string]string{below, proxy.Metadata, variables} {
		for _, key := range slices.Sorted(maps.Keys(layer)) {
			metadata[strings.TrimPrefix(key, "ISTIO_META_")] = layer[key]
		}
	}
	proxy.Metadata = metadata
	return proxy
}

type node struct {
	ID, Cluster string
	// Metadata's values are YAML, on one line.
	Metadata map[string]string
}

func (e *environment) node(w workload, proxy proxyConfig) node {
	// istiod wants some address in the id, and ztunnel gives this one. Nothing dials it.
	ip, name, namespace := cmp.Or(w.IP, "1.1.1.1"), cmp.Or(e.text("POD_NAME"), w.Name), cmp.Or(e.text("POD_NAMESPACE"), w.Namespace)
	n := node{
		ID: fmt.Sprintf("ztunnel~%s~%s.%s~%[3]s.svc.cluster.local", ip, name, namespace), Cluster: name + "." + namespace,
		Metadata: map[string]string{"NAME": quote(name), "NAMESPACE": quote(namespace), "INSTANCE_IPS": quote(ip), "NODE_NAME": quote(w.Node)},
	}
	for key, value := range proxy.Metadata {
		n.Metadata[key] = quote(value)
	}
	const prefix = "ISTIO_METAJSON_"
	for _, name := range e.withPrefix(prefix) {
		var value bytes.Buffer
		if json.Compact(&value, []byte(e.text(name))) != nil {
			e.fail(name, "this is not JSON", "write JSON, or use ISTIO_META_ for plain text")
		}
		n.Metadata[name[len(prefix):]] = value.String()
	}
	return n
}

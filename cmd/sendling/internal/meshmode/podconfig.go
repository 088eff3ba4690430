package meshmode

import (
	"cmp"
	"encoding/json"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
)

const proxyConfigAnnotation = "proxy.istio.io/config"

// members is a JSON object.
type members map[string]json.RawMessage

// podProxyConfig is Istio's ProxyConfig. istiod reads most of it, from the node's metadata.
type podProxyConfig struct {
	whole members

	DiscoveryAddress, ServiceCluster   string
	AdminPort, StatusPort, Concurrency uint16
	Drain, TerminationDrain            time.Duration
	// Metadata has only the keys that start with ISTIO_META_.
	Metadata, Runtime map[string]string
	Stats             statsInclusion
	AccessLogService  collector
	Tracing           struct {
		collector
		Zipkin, Datadog, Lightstep collector
	}
}

type statsInclusion struct{ InclusionPrefixes, InclusionSuffixes, InclusionRegexps []string }

type collector struct {
	Address     string
	TLSSettings struct{ Mode string }
	// OtherTLS is the same in its other spelling, which must not pass for plaintext.
	OtherTLS struct{ Mode string } `json:"tls_settings"`
}

// podProxyConfig lays the Pod's annotation over PROXY_CONFIG, and that over the mesh's file.
func (e *environment) podProxyConfig(annotations map[string]string) podProxyConfig {
	c := podProxyConfig{whole: make(members), Drain: 45 * time.Second, TerminationDrain: 5 * time.Second}
	for _, layer := range []setting{
		{meshConfigFile, string(e.object(e.optionalFile(meshConfigFile))["defaultConfig"])},
		e.first("PROXY_CONFIG"),
		{"the annotation " + proxyConfigAnnotation, annotations[proxyConfigAnnotation]},
	} {
		for key, value := range e.object(layer) {
			// These two are merged, and any other replaces what lies below.
			if key == "proxyMetadata" || key == "proxyHeaders" {
				merged := e.rawObject(setting{layer.Name, string(c.whole[key])})
				maps.Copy(merged, e.rawObject(setting{layer.Name, string(value)}))
				// The rest are variables, which may hold secrets, and which injection has put in the environment.
				maps.DeleteFunc(merged, func(name string, _ json.RawMessage) bool {
					return key == "proxyMetadata" && !strings.HasPrefix(name, "ISTIO_META_")
				})
				value = json.RawMessage(oneLine(merged))
			}
			c.whole[key] = value
		}
	}
	readMember(e, c.whole, "discoveryAddress", &c.DiscoveryAddress)
	readMember(e, c.whole, "serviceCluster", &c.ServiceCluster)
	readMember(e, c.whole, "proxyAdminPort", &c.AdminPort)
	readMember(e, c.whole, "statusPort", &c.StatusPort)
	readMember(e, c.whole, "concurrency", &c.Concurrency)
	readMember(e, c.whole, "drainDuration", (*jsonDuration)(&c.Drain))
	readMember(e, c.whole, "terminationDrainDuration", (*jsonDuration)(&c.TerminationDrain))
	readMember(e, c.whole, "proxyMetadata", &c.Metadata)
	readMember(e, c.whole, "runtimeValues", &c.Runtime)
	readMember(e, c.whole, "proxyStatsMatcher", &c.Stats)
	readMember(e, c.whole, "envoyAccessLogService", &c.AccessLogService)
	readMember(e, c.whole, "tracing", &c.Tracing)
	for _, key := range []string{"customConfigFile", "proxyBootstrapTemplatePath"} {
		if c.whole[key] != nil {
			e.fail("PROXY_CONFIG "+key, "the bootstrap is not made from a file", "edit the output of --print-bootstrap, and run that with sendling -c")
		}
	}
	for _, key := range []string{"caCertificatesPem", "envoyMetricsService", "statsdUdpAddress"} {
		if !slices.Contains([]string{"", "{}", "[]", `""`, "null"}, string(c.whole[key])) {
			e.note("PROXY_CONFIG "+key, "it has no effect without pilot-agent")
		}
	}
	return c
}

func readMember[T any](e *environment, object members, key string, into *T) {
	if value := object[key]; value != nil && json.Unmarshal(value, into) != nil {
		e.fail("PROXY_CONFIG "+key, "this is not of the expected form", "see Istio's reference for ProxyConfig")
	}
}

type jsonDuration time.Duration

func (d *jsonDuration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = jsonDuration(max(parsed, 0))
	return err
}

// rawObject reads a mapping in YAML or JSON.
func (e *environment) rawObject(given setting) members {
	const fix = "see Istio's reference for ProxyConfig"
	var tree map[string]any
	readYAML(e, given, &tree, fix)
	object := make(members)
	for key, value := range tree {
		var err error
		if object[key], err = json.Marshal(value); err != nil {
			e.fail(given.Name, "it has a key or a number that JSON cannot hold", fix)
			return make(members)
		}
	}
	return object
}

// object is rawObject for a proto message, whose keys have two spellings. It gives them in camel case.
func (e *environment) object(given setting) members {
	object := make(members)
	for key, value := range e.rawObject(given) {
		words := strings.Split(key, "_")
		for i := 1; i < len(words); i++ {
			if word := words[i]; word != "" {
				words[i] = strings.ToUpper(word[:1]) + word[1:]
			}
		}
		object[strings.Join(words, "")] = value
	}
	return object
}

// collectors returns those that istiod expects the bootstrap to define. It sends the clusters of extension providers itself.
func (e *environment) collectors(c podProxyConfig) map[string]*server {
	const useProvider = "use one of the mesh's extensionProviders"
	if cmp.Or(c.Tracing.Datadog.Address, c.Tracing.Lightstep.Address) != "" {
		e.note("PROXY_CONFIG tracing", "only zipkin has an effect here; "+useProvider)
	}
	zipkin := c.Tracing.collector
	zipkin.Address = c.Tracing.Zipkin.Address
	all := make(map[string]*server)
	add := func(cluster, key string, given collector) {
		if given.Address == "" {
			return
		}
		origin := "PROXY_CONFIG " + key
		host, digits, _ := net.SplitHostPort(given.Address)
		port, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || host == "" {
			e.fail(origin, "its address is not a server's", "write HOST:PORT")
		}
		if mode := cmp.Or(given.TLSSettings.Mode, given.OtherTLS.Mode); mode != "" && mode != "DISABLE" {
			e.fail(origin, "tlsSettings is not supported here", useProvider+", with a DestinationRule")
		}
		all[cluster] = &server{Origin: origin, Host: host, Port: uint16(port)}
	}
	add("zipkin", "tracing", zipkin)
	add("envoy_accesslog_service", "envoyAccessLogService", c.AccessLogService)
	return all
}

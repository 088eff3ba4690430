package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sendling/sendling/internal/devca"
)

// These build stock Envoy bootstraps in YAML's flow style, which nests without
// indentation. A "fields" argument is the inside of a mapping: `a: 1, b: {c: 2}`.

// mapping joins the fields that are not empty.
func mapping(fields ...string) string { return "{" + joinNonEmpty(fields) + "}" }

func list(items ...string) string { return "[" + joinNonEmpty(items) + "]" }

func joinNonEmpty(parts []string) string {
	var kept []string
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, ",\n ")
}

// typed returns an Any of a type below envoy.extensions.
func typed(extensionType string, fields ...string) string {
	return mapping(`"@type": type.googleapis.com/envoy.extensions.`+extensionType, joinNonEmpty(fields))
}

// extension returns a named filter, transport socket or logger.
func extension(name, extensionType string, fields ...string) string {
	return mapping("name: "+name, "typed_config: "+typed(extensionType, fields...))
}

// socketAddress takes host:port, or the path of a Unix socket.
func socketAddress(address string) string {
	if host, port, err := net.SplitHostPort(address); err == nil {
		return fmt.Sprintf("{socket_address: {address: %q, port_value: %s}}", host, port)
	}
	return fmt.Sprintf("{pipe: {path: %q}}", address)
}

func inline[Text string | []byte](text Text) string {
	return "{inline_string: " + strconv.Quote(string(text)) + "}"
}

// bootstrap has an admin port, and a node for SDS.
type bootstrap struct {
	listeners []listener
	clusters  []cluster
	secrets   []string
	fields    string
}

func (b bootstrap) String() string {
	return mapping(
		"node: {id: test, cluster: test}",
		"admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"static_resources: "+mapping("listeners: "+listOf(b.listeners), "clusters: "+listOf(b.clusters), "secrets: "+list(b.secrets...)),
		b.fields)
}

func listOf[T fmt.Stringer](items []T) string {
	var texts []string
	for _, item := range items {
		texts = append(texts, item.String())
	}
	return list(texts...)
}

// gateway is a bootstrap with one listener.
func gateway(l listener, clusters ...cluster) string {
	return bootstrap{listeners: []listener{l}, clusters: clusters}.String()
}

// listener by default is named "in", takes a free port, and sends all HTTP to the cluster "up".
type listener struct {
	name, address string
	// tls is the fields of a DownstreamTlsContext.
	tls string
	// manager is more fields of the connection manager.
	manager string
	// filters come before the router.
	filters []string
	routes  []string
	// virtualHosts replaces the one virtual host that holds the routes.
	virtualHosts []string
	// network replaces the connection manager.
	network string
}

func (l listener) String() string {
	name := cmp.Or(l.name, "in")
	routes := cmp.Or(joinNonEmpty(l.routes), "{match: {prefix: /}, route: {cluster: up}}")
	hosts := cmp.Or(joinNonEmpty(l.virtualHosts), `{name: all, domains: ["*"], routes: `+list(routes)+"}")
	manager := extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager",
		"stat_prefix: "+name,
		"route_config: {virtual_hosts: "+list(hosts)+"}",
		"http_filters: "+list(joinNonEmpty(l.filters), extension("router", "filters.http.router.v3.Router")),
		l.manager)
	return mapping(
		"name: "+name,
		"address: "+socketAddress(cmp.Or(l.address, "127.0.0.1:0")),
		"filter_chains: "+list(mapping("filters: "+list(cmp.Or(l.network, manager)), transportSocket("Downstream", l.tls))))
}

// cluster by default is named "up", and speaks HTTP/1.1.
type cluster struct {
	name      string
	endpoints []string
	protocol  protocol
	// protocolOptions is the fields of its Http1ProtocolOptions, or of those of its later version.
	protocolOptions string
	// tls is the fields of an UpstreamTlsContext.
	tls string
	// filters are upstream filters, before the codec.
	filters []string
	// eds is the ConfigSource of its endpoints, if they are discovered.
	eds    string
	fields string
}

func (c cluster) String() string {
	name, socket := cmp.Or(c.name, "up"), transportSocket("Upstream", c.tls)
	if c.protocol == h3 {
		trusting := "common_tls_context: {validation_context: {trusted_ca: " + inline(quicIdentity().ca.PEM()) + "}}"
		socket = "transport_socket: " + extension("quic", "transport_sockets.quic.v3.QuicUpstreamTransport", "upstream_tls_context: "+mapping(cmp.Or(c.tls, trusting)))
		c.endpoints = slices.Clone(c.endpoints)
		for i, address := range c.endpoints {
			c.endpoints[i] = quicAddress(address)
		}
	}
	endpoints := "load_assignment: " + loadAssignment(name, c.endpoints)
	if c.eds != "" {
		endpoints = "type: EDS, eds_cluster_config: {eds_config: " + c.eds + "}"
	}
	options, filters := "http_protocol_options", ""
	switch c.protocol {
	case h2:
		options = "http2_protocol_options"
	case h3:
		options = "http3_protocol_options"
	}
	if len(c.filters) > 0 {
		filters = "http_filters: " + list(joinNonEmpty(c.filters), extension("codec", "filters.http.upstream_codec.v3.UpstreamCodec"))
	}
	return mapping(
		"name: "+name,
		endpoints,
		"typed_extension_protocol_options: {envoy.extensions.upstreams.http.v3.HttpProtocolOptions: "+
			typed("upstreams.http.v3.HttpProtocolOptions", "explicit_http_config: {"+options+": "+mapping(c.protocolOptions)+"}", filters)+"}",
		socket,
		c.fields)
}

func loadAssignment(cluster string, addresses []string) string {
	var endpoints []string
	for _, address := range addresses {
		endpoints = append(endpoints, "{endpoint: {address: "+socketAddress(address)+"}}")
	}
	return mapping("cluster_name: "+cluster, "endpoints: [{lb_endpoints: "+list(endpoints...)+"}]")
}

func transportSocket(side, fields string) string {
	if fields == "" {
		return ""
	}
	return "transport_socket: " + extension("tls", "transport_sockets.tls.v3."+side+"TlsContext", fields)
}

const (
	quicName = "quic.test"
	// quicTwinSuffix ends the name of a listener's twin.
	quicTwinSuffix = "-quic"
)

type quicCredentials struct {
	ca   *devca.CA
	leaf *devca.Leaf
}

// quicIdentity secures HTTP/3 in tests that would otherwise be in plaintext.
var quicIdentity = sync.OnceValue(func() (id quicCredentials) {
	var err error
	if id.ca, err = devca.New("QUIC CA"); err == nil {
		id.leaf, err = id.ca.Issue(devca.Subject{DNSNames: []string{quicName}})
	}
	if err != nil {
		panic(err)
	}
	return id
})

// quicDownstream returns a filter chain's transport socket, for the fields of a DownstreamTlsContext and more of its own.
func quicDownstream(tls string, fields ...string) string {
	return extension("quic", "transport_sockets.quic.v3.QuicDownstreamTransport",
		"downstream_tls_context: "+mapping(cmp.Or(tls, "common_tls_context: "+mapping(inlineCertificate(quicIdentity().leaf)))), joinNonEmpty(fields))
}

// hasQUICTwins is true in a subtest that is named for h3, as a pairing may be.
func hasQUICTwins(t *testing.T) bool {
	return regexp.MustCompile(`/(h\d-)?h3(-h\d)?(/|$)`).MatchString(t.Name())
}

// withQUICTwins gives each static listener that has a single, plaintext connection manager a twin
// that serves the same over HTTP/3. Clients and clusters that speak h3 find it by the original's address.
func withQUICTwins(t *testing.T, config string) string {
	if !hasQUICTwins(t) {
		return config
	}
	type object = map[string]any
	parse := func(text string) (parsed object) {
		if err := yaml.Unmarshal([]byte(text), &parsed); err != nil {
			t.Fatal(err)
		}
		return parsed
	}
	root := parse(config)
	static, _ := root["static_resources"].(object)
	originals, _ := static["listeners"].([]any)
	for _, original := range originals {
		twin := parse(string(must(yaml.Marshal(original))(t)))
		chains, _ := twin["filter_chains"].([]any)
		if len(chains) != 1 || twin["address"] == nil || chains[0].(object)["transport_socket"] != nil {
			continue
		}
		filters := chains[0].(object)["filters"].([]any)
		manager := filters[len(filters)-1].(object)["typed_config"].(object)
		if !strings.HasSuffix(manager["@type"].(string), "HttpConnectionManager") {
			continue
		}
		manager["codec_type"], chains[0].(object)["transport_socket"] = "HTTP3", parse(quicDownstream(""))
		maps.Copy(twin, parse(mapping(fmt.Sprint("name: ", twin["name"], quicTwinSuffix), quicListenerFields(""))))
		static["listeners"] = append(static["listeners"].([]any), twin)
	}
	return string(must(yaml.Marshal(root))(t))
}

// quicListenerFields takes the fields of quic_options.
func quicListenerFields(options string) string {
	return "address: {socket_address: {protocol: UDP, address: 127.0.0.1, port_value: 0}}, udp_listener_config: {quic_options: " + mapping(options) + "}"
}

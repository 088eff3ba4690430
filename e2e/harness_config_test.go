package e2e

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"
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
	// protocolOptions is the fields of its Http1ProtocolOptions or Http2ProtocolOptions.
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
	name := cmp.Or(c.name, "up")
	endpoints := "load_assignment: " + loadAssignment(name, c.endpoints)
	if c.eds != "" {
		endpoints = "type: EDS, eds_cluster_config: {eds_config: " + c.eds + "}"
	}
	options, filters := "http_protocol_options", ""
	if c.protocol == h2 {
		options = "http2_protocol_options"
	}
	if len(c.filters) > 0 {
		filters = "http_filters: " + list(joinNonEmpty(c.filters), extension("codec", "filters.http.upstream_codec.v3.UpstreamCodec"))
	}
	return mapping(
		"name: "+name,
		endpoints,
		"typed_extension_protocol_options: {envoy.extensions.upstreams.http.v3.HttpProtocolOptions: "+
			typed("upstreams.http.v3.HttpProtocolOptions", "explicit_http_config: {"+options+": "+mapping(c.protocolOptions)+"}", filters)+"}",
		transportSocket("Upstream", c.tls),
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

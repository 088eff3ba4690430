package cel

import (
	"crypto/tls"
	"crypto/x509"
	"maps"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/interpreter"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/tlstext"
)

// attributeNames lists the members of a variable, or is nil if they are not fixed.
func attributeNames(variable string) []string {
	switch variable {
	case "request":
		return []string{"path", "url_path", "host", "scheme", "method", "headers", "referer", "useragent", "time", "id",
			"protocol", "query", "duration", "size", "total_size"}
	case "response":
		return []string{"code", "code_details", "flags", "grpc_status", "headers", "trailers", "size", "total_size"}
	case "source", "destination":
		return []string{"address", "port"}
	case "connection":
		return []string{"id", "mtls", "requested_server_name", "tls_version", "sha256_peer_certificate_digest",
			"subject_local_certificate", "subject_peer_certificate", "dns_san_local_certificate", "dns_san_peer_certificate",
			"uri_san_local_certificate", "uri_san_peer_certificate"}
	case "upstream":
		return []string{"address", "port", "local_address", "transport_failure_reason", "request_attempt_count", "tls_version",
			"sha256_peer_certificate_digest", "subject_peer_certificate", "dns_san_peer_certificate", "uri_san_peer_certificate"}
	case "xds":
		return []string{"node", "cluster_name", "cluster_metadata", "route_name", "route_metadata", "virtual_host_name",
			"virtual_host_metadata", "upstream_host_metadata", "filter_chain_name"}
	case "metadata":
		return []string{"filter_metadata"}
	}
	return nil
}

// attributes reads an Input on demand. Its methods return nil for what is missing.
type attributes struct {
	Input
	node ref.Val
	// discreet hides secrets, since the result is shown to someone.
	discreet bool
}

// Parent implements [interpreter.Activation].
func (*attributes) Parent() interpreter.Activation { return nil }

// ResolveName implements [interpreter.Activation]. It is asked for "request.path" before
// "request", so most expressions make no map.
func (a *attributes) ResolveName(name string) (any, bool) {
	var value ref.Val
	if variable, member, qualified := strings.Cut(name, "."); qualified {
		value = a.member(variable, member)
	} else if name == "filter_state" {
		value = a.filterState()
	} else if attributeNames(name) != nil {
		value = &lazyMap{
			find: func(member string) ref.Val { return a.member(name, member) },
			keys: func() []string { return attributeNames(name) },
		}
	}
	return value, value != nil
}

func (a *attributes) member(variable, name string) ref.Val {
	switch variable {
	case "request":
		return a.request(name)
	case "response":
		return a.response(name)
	case "source":
		return a.source(name)
	case "destination":
		if a.Conn != nil {
			return addressPart(a.Conn.LocalAddr(), name)
		}
	case "connection":
		return a.connection(name)
	case "upstream":
		return a.upstream(name)
	case "xds":
		return a.xds(name)
	case "metadata":
		if name == "filter_metadata" {
			return namespaces(a.dynamicMetadata())
		}
	}
	return nil
}

func (a *attributes) dynamicMetadata() map[string]*structpb.Struct {
	switch {
	case a.Info != nil && a.Request == nil && a.Conn != nil: // A proxied TCP connection.
		all := maps.Collect(maps.All(a.Conn.Metadata))
		maps.Copy(all, a.Info.Metadata)
		return all
	case a.Info != nil:
		return a.Info.Metadata
	case a.Conn != nil:
		return a.Conn.Metadata
	}
	return nil
}

func (a *attributes) source(name string) ref.Val {
	if a.Conn == nil {
		return nil
	}
	addr := a.Conn.RemoteAddr()
	if a.Info != nil && a.Info.ClientIP.IsValid() && a.Info.ClientIP != socket.AddrPort(addr).Addr() {
		addr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(a.Info.ClientIP, 0))
	}
	return addressPart(addr, name)
}

func addressPart(addr net.Addr, name string) ref.Val {
	switch {
	case name == "address" && addr != nil:
		return types.String(addr.String())
	case name == "port" && socket.AddrPort(addr).IsValid():
		return types.Int(socket.AddrPort(addr).Port())
	}
	return nil
}

func (a *attributes) connection(name string) ref.Val {
	conn := a.Conn
	switch {
	case conn == nil:
		return nil
	case name == "id":
		return types.Uint(conn.ID)
	case name == "mtls":
		return types.Bool(conn.TLS != nil && len(conn.TLS.PeerCertificates) > 0)
	case name == "requested_server_name":
		return types.String(strings.ToLower(conn.ServerName))
	case conn.TLS == nil:
		return nil
	}
	if part, ok := strings.CutSuffix(name, "_local_certificate"); ok && conn.LocalCertificate != nil {
		return certificatePart(conn.LocalCertificate.Leaf, part)
	}
	return sessionPart(conn.TLS, name)
}

// sessionPart reads what a client's and an upstream's TLS have in common.
func sessionPart(session *tls.ConnectionState, name string) ref.Val {
	if name == "tls_version" {
		return types.String(tlstext.VersionName(session.Version))
	}
	var peer *x509.Certificate
	if len(session.PeerCertificates) > 0 {
		peer = session.PeerCertificates[0]
	}
	if part, ok := strings.CutSuffix(name, "_peer_certificate"); ok {
		return certificatePart(peer, part)
	}
	if name == "sha256_peer_certificate_digest" && peer != nil {
		return types.String(tlstext.Fingerprint(peer))
	}
	return nil
}

func certificatePart(cert *x509.Certificate, part string) ref.Val {
	switch {
	case cert == nil && part == "subject":
		return types.String("")
	case cert == nil:
	case part == "subject":
		return types.String(tlstext.Subject(cert))
	case part == "dns_san" && len(cert.DNSNames) > 0:
		return types.String(cert.DNSNames[0])
	case part == "uri_san" && len(cert.URIs) > 0:
		return types.String(cert.URIs[0].String())
	}
	return nil
}

func (a *attributes) upstream(name string) ref.Val {
	if a.Info == nil {
		return nil
	}
	upstream := &a.Info.Upstream
	switch name {
	case "address":
		return textIfAny(upstream.Host)
	case "port":
		if _, port, err := net.SplitHostPort(upstream.Host); err == nil {
			return integer(port)
		}
	case "local_address":
		return addressPart(upstream.LocalAddr, "address")
	case "transport_failure_reason":
		if upstream.Cluster != "" {
			return types.String(upstream.TransportFailure)
		}
	case "request_attempt_count":
		return types.Uint(upstream.Attempts)
	default:
		if upstream.TLS != nil {
			return sessionPart(new(upstream.TLS.ConnectionState()), name)
		}
	}
	return nil
}

// tableEntry is a route of a route table, which knows more than a [message.Route] tells.
type tableEntry interface {
	ClusterName(*message.Request) string
	VirtualHostMetadata() map[string]*structpb.Struct
}

func (a *attributes) xds(name string) ref.Val {
	switch {
	case name == "node":
		return a.node
	case name == "filter_chain_name" && a.Conn != nil:
		return types.String(a.Conn.ChainName)
	case a.Info == nil:
		return nil
	}
	upstream, route := &a.Info.Upstream, a.Info.Route
	entry, _ := route.(tableEntry)
	switch {
	case name == "cluster_name" && upstream.Cluster == "" && entry != nil && a.Request != nil:
		return textIfAny(entry.ClusterName(a.Request))
	case name == "virtual_host_metadata" && entry != nil:
		return metadataValue(entry.VirtualHostMetadata())
	case name == "cluster_name":
		return textIfAny(upstream.Cluster)
	case name == "cluster_metadata" && upstream.Cluster != "":
		return metadataValue(upstream.ClusterMetadata)
	case name == "upstream_host_metadata" && upstream.Host != "":
		return metadataValue(upstream.HostMetadata)
	case route == nil:
	case name == "route_name":
		return types.String(route.Name())
	case name == "route_metadata":
		return metadataValue(route.Metadata())
	case name == "virtual_host_name":
		return types.String(route.VirtualHostName())
	}
	return nil
}

func (a *attributes) filterState() ref.Val {
	var state message.State
	if a.Info != nil {
		state = a.Info.State
	} else if a.Conn != nil {
		state = a.Conn.State
	}
	return &lazyMap{
		find: func(key string) ref.Val {
			for _, entry := range state {
				if entry.Key == key {
					return a.stateValue(entry)
				}
			}
			// A proxied connection may learn this late, from its upstream.
			if key == peer.UpstreamKey && a.Info != nil {
				if upstream := peer.Upstream(a.Info); upstream != "" {
					return peerValue(upstream)
				}
			}
			return nil
		},
		keys: func() (keys []string) {
			for _, entry := range state {
				keys = append(keys, entry.Key)
			}
			return keys
		},
	}
}

// stateValue is bytes, as in Envoy, but for the keys that hold an address or an Istio peer.
func (a *attributes) stateValue(entry message.StateEntry) ref.Val {
	text := a.shown("", entry.Value, entry.Secret)
	switch entry.Key {
	case peer.DownstreamKey, peer.UpstreamKey:
		return peerValue(peer.Text(text))
	case "envoy.network.transport_socket.original_dst_address",
		"envoy.filters.listener.original_dst.local_ip", "envoy.filters.listener.original_dst.remote_ip":
		if addr, err := netip.ParseAddrPort(text); err == nil {
			return types.NewRefValMap(types.DefaultTypeAdapter, map[ref.Val]ref.Val{
				types.String("ip"): types.String(addr.Addr().String()), types.String("port"): types.Int(addr.Port()),
			})
		}
	}
	return types.Bytes(text)
}

// shown returns a value as the expression may see it.
func (a *attributes) shown(header, value string, secret bool) string {
	switch {
	case !a.discreet:
	case secret:
		return message.Redacted
	case a.Redact != nil:
		return a.Redact(header, value)
	}
	return value
}

func textIfAny(text string) ref.Val {
	if text == "" {
		return nil
	}
	return types.String(text)
}

func integer(text string) ref.Val {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return nil
	}
	return types.Int(n)
}

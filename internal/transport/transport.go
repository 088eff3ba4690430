// Package transport compiles Envoy's transport sockets, and runs their TLS handshakes.
//
// Certificates and CA bundles are loaded from their handles at each handshake, so a
// rotation rebuilds nothing. Peers are checked in VerifyConnection, which a resumed
// session goes through too.
package transport

import (
	"log/slog"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	quicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/quic/v3"
	rawv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/raw_buffer/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Deps is what a transport socket needs of the proxy.
type Deps struct {
	Secrets *secret.Store
	// Stats is the listener's or the cluster's scope.
	Stats stats.Scope
	// Log names the listener or the cluster.
	Log *slog.Logger
}

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.TransportSocket{}, "name", "typed_config"),
		support.Honour(&rawv3.RawBuffer{}),
		support.Honour(&tlsv3.UpstreamTlsContext{},
			"common_tls_context", "sni", "auto_host_sni", "auto_sni_san_validation", "max_session_keys"),
		// No session is ever kept on the server, so disable_stateful_session_resumption always holds.
		support.Honour(&tlsv3.DownstreamTlsContext{},
			"common_tls_context", "require_client_certificate", "require_sni", "full_scan_certs_on_sni_mismatch",
			"disable_stateless_session_resumption", "disable_stateful_session_resumption",
			"session_ticket_keys", "session_ticket_keys_sds_secret_config", "session_timeout", "ocsp_staple_policy").
			Harmless("the order of the allowed cipher suites is chosen to suit both sides' hardware", "prefer_client_ciphers"),
		support.Honour(&tlsv3.CommonTlsContext{},
			"tls_params", "tls_certificates", "tls_certificate_sds_secret_configs", "alpn_protocols",
			"validation_context", "validation_context_sds_secret_config", "combined_validation_context", "custom_tls_certificate_selector").
			Refused("remove it: session keys are never written anywhere", "key_log"),
		support.Honour(&quicv3.QuicDownstreamTransport{}, "downstream_tls_context", "enable_resumption").
			Harmless("early data is never accepted, so a client sends its request after the handshake", "enable_early_data"),
		support.Honour(&quicv3.QuicUpstreamTransport{}, "upstream_tls_context"),
		support.Honour(&egressv1.Mint{}, "ca"),
		support.Honour(&tlsv3.CommonTlsContext_CombinedCertificateValidationContext{},
			"default_validation_context", "validation_context_sds_secret_config"),
		support.Honour(&tlsv3.TlsParameters{},
			"tls_minimum_protocol_version", "tls_maximum_protocol_version", "cipher_suites", "ecdh_curves").
			Refused("remove it: the signature algorithms cannot be narrowed", "signature_algorithms"),
	}
}

// unpackTLS fills into from the socket at s. It reports false for plaintext, and for a
// socket that it refuses.
func unpackTLS(s compile.Scope, socket *corev3.TransportSocket, into proto.Message) bool {
	packed := socket.GetTypedConfig()
	namedRaw := packed == nil && (socket.GetName() == "envoy.transport_sockets.raw_buffer" || socket.GetName() == "raw_buffer")
	if socket == nil || namedRaw || packed.MessageIs(&rawv3.RawBuffer{}) {
		return false
	}
	return compile.Unpack(s.Field("typed_config"), packed, into)
}

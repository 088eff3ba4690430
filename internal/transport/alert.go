package transport

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/quic-go/quic-go"
)

// alert is a TLS alert (RFC 8446, section 6.2).
type alert struct {
	code tls.AlertError
	// name is BoringSSL's, which Envoy shows to clients.
	name string
	// meaning follows "the upstream" or "the client".
	meaning string
	// endsHandshake is true if the alert means that no data was accepted.
	endsHandshake bool
}

var alerts = [...]alert{
	{40, "SSLV3_ALERT_HANDSHAKE_FAILURE", "shares no cipher suite or curve with us, or wants another certificate or server name", true},
	{42, "SSLV3_ALERT_BAD_CERTIFICATE", "does not accept our certificate", true},
	{43, "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE", "does not accept our certificate's type or key usage", true},
	{44, "SSLV3_ALERT_CERTIFICATE_REVOKED", "holds our certificate to be revoked", true},
	{45, "SSLV3_ALERT_CERTIFICATE_EXPIRED", "finds our certificate expired or not yet valid", true},
	{46, "SSLV3_ALERT_CERTIFICATE_UNKNOWN", "does not accept our certificate, perhaps for the names in it", true},
	{48, "TLSV1_ALERT_UNKNOWN_CA", "does not trust our certificate's issuer", true},
	{49, "TLSV1_ALERT_ACCESS_DENIED", "trusts our certificate but denies it access", true},
	{51, "TLSV1_ALERT_DECRYPT_ERROR", "cannot verify a signature of ours; its CA may have our issuer's name but another key", true},
	{70, "TLSV1_ALERT_PROTOCOL_VERSION", "supports none of our TLS versions; see tls_params", true},
	{71, "TLSV1_ALERT_INSUFFICIENT_SECURITY", "wants stronger cipher suites; see tls_params", true},
	{80, "TLSV1_ALERT_INTERNAL_ERROR", "had an error of its own; it may have no certificate for the server name", false},
	{112, "TLSV1_ALERT_UNRECOGNIZED_NAME", "does not serve the server name; see sni", true},
	{116, "TLSV1_ALERT_CERTIFICATE_REQUIRED", "requires a client certificate", true},
	{120, "TLSV1_ALERT_NO_APPLICATION_PROTOCOL", "supports none of our application protocols; see alpn_protocols", true},
}

// diagnoseAlert returns nil unless err is an alert that peer sent.
func diagnoseAlert(err error, peer role) *failure {
	var (
		text   string
		remote error
	)
	if overTCP, ok := errors.AsType[*net.OpError](err); ok && overTCP.Op == "remote error" {
		// The alert's type is not exported, but its text is that of the AlertError.
		text, remote = overTCP.Err.Error(), overTCP
	} else if overQUIC, ok := errors.AsType[*quic.TransportError](err); ok && overQUIC.Remote && overQUIC.ErrorCode.IsCryptoError() {
		text, remote = tls.AlertError(uint8(overQUIC.ErrorCode)).Error(), overQUIC
	} else {
		return nil
	}
	f := &failure{refusedBy: peer, cause: remote}
	meaning := "broke off the connection"
	for i := range alerts {
		if alerts[i].code.Error() == text {
			f.alert, meaning = &alerts[i], alerts[i].meaning
		}
	}
	f.reason = fmt.Sprintf("the %s %s (alert: %s)", peer, meaning, strings.TrimPrefix(text, "tls: "))
	return f
}

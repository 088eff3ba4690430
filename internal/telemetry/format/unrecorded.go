package format

import "slices"

// isUnrecorded reports whether Envoy has a command whose value this proxy does not keep.
func isUnrecorded(name string) bool {
	switch name {
	case "REQUEST_TX_DURATION", "ROUNDTRIP_DURATION", "DOWNSTREAM_HANDSHAKE_DURATION",
		"UPSTREAM_CONNECTION_POOL_READY_DURATION", "BYTES_RETRANSMITTED", "PACKETS_RETRANSMITTED", "CUSTOM_FLAGS",
		"UPSTREAM_CONNECTION_ID", "UPSTREAM_FILTER_STATE", "DOWNSTREAM_TRANSPORT_FAILURE_REASON",
		"UPSTREAM_LOCAL_URI_SAN", "UPSTREAM_LOCAL_DNS_SAN", "UPSTREAM_LOCAL_IP_SAN",
		"DOWNSTREAM_PEER_OTHERNAME_SAN", "DOWNSTREAM_LOCAL_OTHERNAME_SAN":
		return true
	}
	side, rest := sideOf(name)
	return side != nil && slices.Contains([]string{
		"TLS_SESSION_ID", "WIRE_BYTES_SENT", "WIRE_BYTES_RECEIVED", "HEADER_BYTES_SENT", "HEADER_BYTES_RECEIVED",
		"DECOMPRESSED_HEADER_BYTES_SENT", "DECOMPRESSED_HEADER_BYTES_RECEIVED",
	}, rest)
}

// unrecorded lets a log go without the value, since that is only telemetry. Anywhere else it
// would change what a message carries. part is the piece of the argument that is to blame, if any.
func (c call) unrecorded(part string) reader {
	cause := "has a value that the proxy does not record"
	if part != "" {
		cause = "needs " + part + ", which the proxy does not record"
	}
	if !c.opts.ForLog {
		c.fail(cause, "remove it")
		return nil
	}
	c.scope.Harmless("format command %" + c.name + "% " + cause + ", so it is always missing")
	return constant(value{})
}

// Package peering is what all who dial an HBONE peer share: its configuration, and its bearer token.
package peering

import (
	"math"
	"net"
	"strconv"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/durationpb"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/tunnel"
)

// RequiredSecret finds a certificate or a CA bundle, and fails s if none is named.
func RequiredSecret[T secret.Value](
	s compile.Scope, cfg *tlsv3.SdsSecretConfig, find func(compile.Scope, *tlsv3.SdsSecretConfig) *secret.Handle[T],
) *secret.Handle[T] {
	if cfg == nil {
		s.Fail("HBONE is mutual TLS, so this is required", "name a secret, as in {name: NAME}")
		return new(secret.Handle[T])
	}
	return find(s, cfg)
}

// CheckIdentities fails s unless there are identities, and each is a SPIFFE ID.
func CheckIdentities(s compile.Scope, identities []string) {
	const fix = "write the peer's SPIFFE ID, such as spiffe://cluster.local/ns/default/sa/api"
	if len(identities) == 0 {
		s.Fail("no identity is listed, and a CA alone would accept any of its workloads as the peer", fix)
	}
	for i, identity := range identities {
		if _, err := spiffeid.FromString(identity); err != nil {
			s.Index(i).Failf(fix, "%q is not a SPIFFE ID: %v", identity, err)
		}
	}
}

// HostPort returns text, and fails s unless that is host:port.
func HostPort(s compile.Scope, text string) string {
	if host, port, err := net.SplitHostPort(text); err != nil || host == "" || !IsPort(port) || !httpguts.ValidHostHeader(text) {
		s.Failf("write host:port, with an IPv6 address in brackets", "%q is not a host and a port", text)
	}
	return text
}

// IsPort reports whether text is a number from 1 to 65535.
func IsPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port != 0
}

// Options compiles a pool's settings, which may be nil.
func Options(s compile.Scope, cfg *hbonev1.Pool) tunnel.Options {
	within := func(field string, value, least uint32) uint32 {
		if value != 0 && (value < least || value > math.MaxInt32) {
			s.Field(field).Failf("write a number from "+strconv.Itoa(int(least))+" to 2147483647", "HTTP/2 does not allow %d", value)
		}
		return value
	}
	positive := func(field string, value *durationpb.Duration) time.Duration {
		if value != nil && value.AsDuration() <= 0 {
			s.Field(field).Fail("the duration is not positive", "write one such as 30s, or leave it out")
		}
		return value.AsDuration()
	}
	const smallestWindow = 65535
	return tunnel.Options{
		MaxStreams:       within("max_tunnels_per_connection", cfg.GetMaxTunnelsPerConnection(), 1),
		StreamWindow:     within("stream_window", cfg.GetStreamWindow(), smallestWindow),
		ConnectionWindow: within("connection_window", cfg.GetConnectionWindow(), smallestWindow),
		IdleTimeout:      positive("idle_timeout", cfg.GetIdleTimeout()),
		PingInterval:     positive("ping_interval", cfg.GetPingInterval()),
		PingTimeout:      positive("ping_timeout", cfg.GetPingTimeout()),
	}
}

package meshmode

import (
	"math"
	"strconv"
	"strings"
	"time"
)

// tuning is what goes straight to a field of the mesh. Zero takes that field's default.
type tuning struct {
	Network, ClusterDomain, CRL                string
	OriginalSource                             string
	MaxStreams, StreamWindow, ConnectionWindow uint32
	IdleTimeout                                time.Duration
	Keepalive                                  bool
	KeepaliveTime, KeepaliveInterval           time.Duration
	KeepaliveProbes                            uint32
	ResponseBaggage, LocalhostAppTunnel        bool
	PeerPort                                   uint32
}

func (e *environment) tuning() tuning {
	const leastWindow, mostWindow = 65535, math.MaxInt32
	t := tuning{
		Network: e.text("NETWORK"), ClusterDomain: e.text("CLUSTER_DOMAIN"), CRL: e.text("CRL_PATH"), OriginalSource: "TRY",
		MaxStreams:         e.number("POOL_MAX_STREAMS_PER_CONNECTION", 1, math.MaxUint16),
		IdleTimeout:        e.duration("POOL_UNUSED_RELEASE_TIMEOUT", time.Millisecond),
		StreamWindow:       e.number("HTTP2_STREAM_WINDOW_SIZE", leastWindow, mostWindow),
		ConnectionWindow:   e.number("HTTP2_CONNECTION_WINDOW_SIZE", leastWindow, mostWindow),
		Keepalive:          e.boolean("KEEPALIVE_ENABLED", true),
		KeepaliveTime:      e.duration("KEEPALIVE_TIME", time.Second),
		KeepaliveInterval:  e.duration("KEEPALIVE_INTERVAL", time.Second),
		KeepaliveProbes:    e.number("KEEPALIVE_RETRIES", 1, 127),
		ResponseBaggage:    e.boolean("ENABLE_RESPONSE_BAGGAGE", true),
		LocalhostAppTunnel: e.boolean("LOCALHOST_APP_TUNNEL", true),
		PeerPort:           e.number("SENDLING_HBONE_PEER_PORT", 1, math.MaxUint16),
	}
	switch {
	case e.text("ENABLE_ORIG_SRC") == "":
	case e.boolean("ENABLE_ORIG_SRC", false):
		t.OriginalSource = "ON"
	default:
		t.OriginalSource = "OFF"
	}
	return t
}

// passOverUnused deals with ztunnel's variables that have no counterpart.
func (e *environment) passOverUnused() {
	e.idle("it is for shared mode", "INPOD_UDS", "INPOD_PORT_REUSE")
	e.idle("the size of frames is not adjustable", "HTTP2_FRAME_SIZE")
	e.idle("PINGs and keepalive find a dead peer", "USER_TIMEOUT_ENABLED")
	e.idle("the process sees its own CPU limit", "ZTUNNEL_CPU_LIMIT", "ZTUNNEL_RESOURCE_CPU_LIMIT", "ZTUNNEL_RESOURCE_CPU_REQUEST")
	e.idle("--log-level and --component-log-level set the levels", "RUST_LOG", "AUTHZ_POLICY_INFO_LOGGING")
	e.idle("PROXY_WORKLOAD_INFO names the service account", "SERVICE_ACCOUNT")
	if e.boolean("FAKE_CA", false) {
		e.fail("FAKE_CA", "there is no built-in CA", "unset it, and set SENDLING_CERT_FILE, SENDLING_KEY_FILE and SENDLING_ROOTS_FILE")
	}
	if e.boolean("TLS12_ENABLED", false) {
		e.fail("TLS12_ENABLED", "tunnels use TLS 1.3 alone", "unset it; ztunnel and Envoy speak 1.3 too")
	}
	if e.text("COMPLIANCE_POLICY") != "" {
		e.fail("COMPLIANCE_POLICY", "TLS cannot be restricted to such a policy", "unset it; X25519MLKEM768 is preferred where the peer has it")
	}
	const preferred = "PREFERED_SERVICE_NAMESPACE" //nolint:misspell // ztunnel spells it so.
	if e.text(preferred) != "" {
		e.fail(preferred, "DNS prefers no namespace but the workload's own", "unset it, and give each host name to one service")
	}
}

func (e *environment) drainTime() time.Duration {
	if e.text("CONNECTION_TERMINATION_DEADLINE") != "" {
		return e.duration("CONNECTION_TERMINATION_DEADLINE", 0)
	}
	if e.text("TERMINATION_GRACE_PERIOD_SECONDS") == "" {
		return 5 * time.Second
	}
	// It ends before whoever gave the grace period kills the process.
	grace := time.Duration(e.number("TERMINATION_GRACE_PERIOD_SECONDS", 0, math.MaxUint32)) * time.Second
	if grace > 10*time.Second {
		return grace - 5*time.Second
	}
	return max(grace-time.Second, time.Second)
}

func (e *environment) concurrency(proxy proxyConfig, cores int) int {
	const name = "ZTUNNEL_WORKER_THREADS"
	text, isShare := strings.CutSuffix(e.text(name), "%")
	if isShare {
		if share, err := strconv.ParseFloat(text, 64); err == nil && share > 0 && share <= 100 {
			return int(math.Ceil(float64(cores) * share / 100))
		}
		e.fail(name, "this is not a share of the cores", "write one above 0% and up to 100%, or a number")
		return 0
	}
	if text == "" {
		return int(proxy.Concurrency)
	}
	return int(e.number(name, 0, math.MaxUint16))
}

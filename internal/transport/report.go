package transport

import (
	"context"
	"crypto/tls"
	"log/slog"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/tlstext"
)

// A context warns of this many failures in each window, and logs the rest at debug.
const (
	warningsPerWindow = 5
	warningWindow     = 10 * time.Second
)

// reporter counts and logs the handshakes of one context.
type reporter struct {
	log                                     *slog.Logger
	handshakes, reused, withoutPeerIdentity *stats.Counter
	// failures has no counter for a kind that others count, such as a timeout.
	failures map[failureKind]*stats.Counter
	ssl      stats.Scope
	// cipherLabel differs between Envoy's listeners and its clusters.
	cipherLabel string

	mu                 sync.Mutex
	windowStart        time.Time
	warned, suppressed int
}

func newReporter(deps Deps, secretsNotReady, cipherLabel string) *reporter {
	ssl := deps.Stats.Sub("ssl")
	return &reporter{
		log:                 deps.Log,
		ssl:                 ssl,
		cipherLabel:         cipherLabel,
		handshakes:          ssl.Counter("handshake"),
		reused:              ssl.Counter("session_reused"),
		withoutPeerIdentity: ssl.Counter("no_certificate"),
		failures: map[failureKind]*stats.Counter{
			negotiation:   ssl.Counter("connection_error"),
			untrusted:     ssl.Counter("fail_verify_error"),
			wrongName:     ssl.Counter("fail_verify_san"),
			wrongHash:     ssl.Counter("fail_verify_cert_hash"),
			noCertificate: ssl.Counter("fail_verify_no_cert"),
			secretMissing: deps.Stats.Counter(secretsNotReady),
		},
	}
}

func (r *reporter) succeeded(state tls.ConnectionState) {
	r.ssl.LabelledCounter("versions", "envoy_ssl_version", tlstext.VersionName(state.Version)).Inc()
	r.ssl.LabelledCounter("ciphers", r.cipherLabel, tlstext.CipherName(state.CipherSuite)).Inc()
	r.handshakes.Inc()
	if state.DidResume {
		r.reused.Inc()
	}
	if len(state.PeerCertificates) == 0 {
		r.withoutPeerIdentity.Inc()
	}
}

// failed logs at debug if the failure is routine. about names the peer and the secrets.
func (r *reporter) failed(f *failure, routine bool, about ...slog.Attr) {
	if counter := r.failures[f.kind]; counter != nil {
		counter.Inc()
	}
	attrs := append([]slog.Attr{slog.String("refused_by", string(f.refusedBy))}, about...)
	attrs = append(attrs, slog.String("reason", f.reason))
	level := slog.LevelDebug
	if !routine {
		if suppressed, ok := r.mayWarn(); ok {
			level = slog.LevelWarn
			if suppressed > 0 {
				attrs = append(attrs, slog.Int("suppressed", suppressed))
			}
		}
	}
	r.log.LogAttrs(context.Background(), level, "TLS handshake failed", attrs...)
}

// mayWarn also returns how many warnings were held back since the last one.
func (r *reporter) mayWarn() (suppressed int, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now := time.Now(); now.Sub(r.windowStart) >= warningWindow {
		r.windowStart, r.warned = now, 0
	}
	if r.warned == warningsPerWindow {
		r.suppressed++
		return 0, false
	}
	r.warned++
	suppressed, r.suppressed = r.suppressed, 0
	return suppressed, true
}

package transport

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
)

// Client is a compiled UpstreamTlsContext. It is safe for concurrent use.
type Client struct {
	params params
	// certificates holds at most one.
	certificates certificates
	bundle       bundle
	sni          string
	hostSNI      bool
	verifySNI    bool
	// pinned is true if each handshake's Target lists the identities that it accepts.
	pinned      bool
	sessionKeys int
	reporter    *reporter
	state       atomic.Pointer[clientState]
}

// Target is what one connection adds to its cluster's settings.
type Target struct {
	// ServerName is the SNI that auto_sni chose, if any.
	ServerName string
	// VerifyName is the host that auto_san_validation wants in the certificate, if any.
	VerifyName string
	// Hostname is the endpoint's, for auto_host_sni.
	Hostname string
	// ALPN is offered unless alpn_protocols is set.
	ALPN []string
	// OverrideALPN offers ALPN even then.
	OverrideALPN bool
	// Identities are the SPIFFE IDs of which an HBONE peer must have one.
	Identities []string
	// QUIC asks for a connection by [Client.DialQUIC].
	QUIC bool
}

// Generation stands for the values of a client's secrets. Compare two with ==.
type Generation struct {
	certificate *secret.Certificate
	trust       trustPair
}

// clientState is all that follows from one generation. Its sessions go with it, so none
// outlives the certificate or the bundle that it was made under.
type clientState struct {
	generation Generation
	verifier   *verifier
	// sessions is nil if resumption is off.
	sessions tls.ClientSessionCache
}

// CompileClient compiles a cluster's transport socket, at s. It returns nil for plaintext.
func CompileClient(s compile.Scope, deps Deps, socket *corev3.TransportSocket) *Client {
	var cfg tlsv3.UpstreamTlsContext
	if !unpackTLS(s, socket, &cfg) {
		return nil
	}
	return compileClient(s.Field("typed_config"), deps, &cfg)
}

func compileClient(at compile.Scope, deps Deps, cfg *tlsv3.UpstreamTlsContext) *Client {
	common, commonAt := cfg.GetCommonTlsContext(), at.Field("common_tls_context")
	c := &Client{
		params:       compileParams(commonAt, common),
		certificates: compileCertificates(commonAt, deps.Secrets, common),
		bundle:       compileBundle(commonAt, deps.Secrets, common),
		sni:          cfg.GetSni(),
		hostSNI:      cfg.GetAutoHostSni(),
		verifySNI:    cfg.GetAutoSniSanValidation(),
		sessionKeys:  int(compile.Uint32(cfg.GetMaxSessionKeys(), 1)),
		reporter:     newClientReporter(deps),
	}
	c.bundle.check(c.verifySNI)
	if c.verifySNI && !c.bundle.configured() {
		at.Field("auto_sni_san_validation").Fail("there is no CA to verify the name with", "add a validation context with trusted_ca")
	}
	if len(c.certificates) > 1 {
		commonAt.Fail("a client can present only one certificate", "keep one")
	}
	if common.GetCustomTlsCertificateSelector() != nil {
		commonAt.Field("custom_tls_certificate_selector").Fail("only a listener can select certificates", "remove it")
	}
	if strings.ContainsRune(c.sni, 0) {
		at.Field("sni").Fail("the name holds a NUL byte", "write a host name")
	}
	return c
}

func newClientReporter(deps Deps) *reporter {
	return newReporter(deps, "client_ssl_socket_factory.upstream_context_secrets_not_ready", "cipher_suite")
}

// Generation changes whenever the client certificate or the CA bundle does.
func (c *Client) Generation() Generation {
	generation, _, _ := c.load()
	return generation
}

// Certificate implements [message.Presenter].
func (c *Client) Certificate() *tls.Certificate {
	if certificate := c.Generation().certificate; certificate != nil {
		return certificate.TLS()
	}
	return nil
}

// load returns the name of a needed secret that has no value, if there is one. An optional
// certificate that has expired has none.
func (c *Client) load() (g Generation, missing string, ok bool) {
	g.trust, missing, ok = c.bundle.load()
	for _, handle := range c.certificates {
		certificate, loaded := handle.Load()
		if loaded && handle.Optional() && time.Now().After(certificate.TLS().Leaf.NotAfter) {
			// An upstream that would let us in without it may refuse the handshake for it.
			certificate, loaded = nil, false
		}
		// HBONE is always mutual.
		if g.certificate = certificate; !loaded && (c.pinned || !handle.Optional()) {
			missing, ok = handle.Name(), false
		}
	}
	return g, missing, ok
}

// VerifiesPeer reports whether only certain upstreams can complete a handshake.
func (c *Client) VerifiesPeer() bool {
	pair, _, _ := c.bundle.load()
	trust := pair.merged()
	return c.bundle.configured() && (trust == nil || !acceptsUntrusted(trust))
}

// ServerName returns the SNI for target, which may be empty.
func (c *Client) ServerName(target Target) string {
	switch {
	case target.ServerName != "":
		return target.ServerName
	case c.hostSNI && target.Hostname != "":
		return target.Hostname
	}
	return c.sni
}

// Handshake secures raw. If that fails, it closes raw, logs and counts the failure, and
// returns a *message.UpstreamError.
func (c *Client) Handshake(ctx context.Context, raw net.Conn, target Target) (*tls.Conn, error) {
	conn, f := c.handshake(ctx, raw, target)
	if f != nil {
		raw.Close()
		return nil, c.fail(f, slog.String("upstream", addressOf(raw)), nameAttr("sni", c.ServerName(target)))
	}
	c.reporter.succeeded(conn.ConnectionState())
	return conn, nil
}

// Refusal explains err, from the first use of a new connection, if it is a TLS alert, and
// is nil otherwise. In TLS 1.3 that is how an upstream refuses a client certificate: the
// handshake has already ended on our side. The refusal is logged and counted.
func (c *Client) Refusal(err error, address string) *message.UpstreamError {
	f := diagnoseAlert(err, upstream)
	if f == nil {
		return nil
	}
	refusal := c.fail(f, slog.String("upstream", address))
	refusal.Sent = f.alert == nil || !f.alert.endsHandshake
	return refusal
}

func (c *Client) fail(f *failure, about ...slog.Attr) *message.UpstreamError {
	c.reporter.failed(f, f.kind == abandoned, append(about, c.certificates.attr("client_certificate"), c.bundle.attr())...)
	switch f.kind {
	case timedOut:
		return &message.UpstreamError{Reason: message.ConnectTimeout, Err: f}
	case abandoned:
		return &message.UpstreamError{Reason: message.LocalConnectFailure, Err: f}
	case secretMissing:
		return &message.UpstreamError{Reason: message.LocalConnectFailure, Transport: f.transportText(), Err: f}
	}
	return &message.UpstreamError{Reason: message.ConnectFailure, Transport: f.transportText(), Err: f}
}

// configure returns the settings of one handshake. It sets askedInVain if the upstream
// wants a certificate and we have none.
func (c *Client) configure(target Target, askedInVain *bool) (*tls.Config, *failure) {
	state, f := c.currentState()
	if f != nil {
		return nil, f
	}
	name, f := c.expectedName(target, state.verifier)
	if f != nil {
		return nil, f
	}
	cfg := c.params.config()
	if cfg.ServerName = c.ServerName(target); target.QUIC {
		name.sni = cfg.ServerName
	}
	if cfg.NextProtos = c.params.alpn; len(cfg.NextProtos) == 0 || target.OverrideALPN {
		cfg.NextProtos = target.ALPN
	}
	cfg.ClientSessionCache = state.sessions
	cfg.InsecureSkipVerify = true // Envoy's rules take the place of the web's.
	cfg.VerifyConnection = func(peer tls.ConnectionState) error { return state.verifier.verify(peer.PeerCertificates, name) }

	// Unlike Config.Certificates, this presents ours whatever CAs the upstream lists.
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if certificate := state.generation.certificate; certificate != nil {
			return certificate.TLS(), nil
		}
		*askedInVain = true
		return new(tls.Certificate), nil
	}
	return cfg, nil
}

func (c *Client) handshake(ctx context.Context, raw net.Conn, target Target) (*tls.Conn, *failure) {
	var askedInVain bool
	cfg, f := c.configure(target, &askedInVain)
	if f != nil {
		return nil, f
	}
	conn := tls.Client(raw, cfg)
	if err := conn.HandshakeContext(ctx); err != nil {
		if f = diagnose(ctx, err, upstream); askedInVain && f.refusedBy == upstream {
			lack := "none is configured"
			if len(c.certificates) > 0 {
				lack = "ours is missing or expired"
			}
			f.reason = "the upstream asked for a client certificate, and " + lack + ": " + f.reason
		}
		return nil, f
	}
	if c.pinned && conn.ConnectionState().NegotiatedProtocol != "h2" {
		return nil, &failure{refusedBy: us, reason: "the upstream did not choose h2 by ALPN, so it is no HBONE peer"}
	}
	return conn, nil
}

func (c *Client) currentState() (*clientState, *failure) {
	generation, missing, ok := c.load()
	if !ok {
		return nil, missingSecret(missing)
	}
	state := c.state.Load()
	if state == nil || state.generation != generation {
		state = &clientState{generation: generation, verifier: newVerifier(generation.trust.merged(), upstream, c.verifySNI)}
		if c.pinned {
			state.verifier.defect = hboneDefect(state.verifier.trust)
		}
		if c.sessionKeys > 0 {
			state.sessions = tls.NewLRUClientSessionCache(c.sessionKeys)
		}
		c.state.Store(state)
	}
	if state.verifier.defect != "" {
		return nil, unusableBundle(state.verifier.defect)
	}
	return state, nil
}

func (c *Client) expectedName(target Target, v *verifier) (expectedName, *failure) {
	sni := c.ServerName(target)
	switch {
	case c.pinned && len(target.Identities) == 0:
		return expectedName{}, &failure{kind: wrongName, refusedBy: us, reason: "no identity is expected of the peer, so none can be accepted"}
	case c.pinned:
		return expectedName{identities: target.Identities}, nil
	case target.VerifyName != "" || !c.verifySNI:
		return expectedName{host: target.VerifyName}, nil
	case sni != "":
		return expectedName{host: sni, replacesMatchers: true}, nil
	case len(v.trust.SANs) == 0:
		return expectedName{}, &failure{kind: wrongName, refusedBy: us,
			reason: "auto_sni_san_validation is set, but this connection has no server name to check; set sni"}
	}
	return expectedName{}, nil
}

func addressOf(conn net.Conn) string {
	if addr := conn.RemoteAddr(); addr != nil {
		return addr.String()
	}
	return ""
}

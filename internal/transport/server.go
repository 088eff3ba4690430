package transport

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
)

// Server is a compiled DownstreamTlsContext. It is safe for concurrent use.
type Server struct {
	params             params
	certificates       certificates
	bundle             bundle
	requireCertificate bool
	requireSNI         bool
	fullScan           bool
	stapling           staplePolicy
	// minter, if set, takes the place of certificates.
	minter   *minter
	tickets  tickets
	reporter *reporter
	state    atomic.Pointer[serverState]
}

// serverState is all that follows from one set of secrets' values.
type serverState struct {
	certificates []*secret.Certificate
	trust        trustPair
	verifier     *verifier
	sharedKeys   *secret.TicketKeys
	// ticketKeys is used for its keys alone. Without sharedKeys it makes and rotates them, and no
	// other filter chain, or later state of this one, can read their tickets.
	ticketKeys tls.Config
}

// CompileServer compiles a filter chain's transport socket, at s. It returns nil for plaintext.
func CompileServer(s compile.Scope, deps Deps, socket *corev3.TransportSocket) *Server {
	var cfg tlsv3.DownstreamTlsContext
	if !unpackTLS(s, socket, &cfg) {
		return nil
	}
	return compileServer(s.Field("typed_config"), deps, &cfg)
}

func compileServer(at compile.Scope, deps Deps, cfg *tlsv3.DownstreamTlsContext) *Server {
	common, commonAt := cfg.GetCommonTlsContext(), at.Field("common_tls_context")
	srv := &Server{
		params:             compileParams(commonAt, common),
		certificates:       compileCertificates(commonAt, deps.Secrets, common),
		bundle:             compileBundle(commonAt, deps.Secrets, common),
		requireCertificate: cfg.GetRequireClientCertificate().GetValue(),
		requireSNI:         cfg.GetRequireSni().GetValue(),
		fullScan:           cfg.GetFullScanCertsOnSniMismatch().GetValue(),
		stapling:           staplePolicy(cfg.GetOcspStaplePolicy()),
		tickets:            compileTickets(at, deps.Secrets, cfg),
		reporter:           newReporter(deps, "server_ssl_socket_factory.downstream_context_secrets_not_ready", "envoy_ssl_cipher"),
	}
	srv.bundle.check(false)
	if srv.requireCertificate && !srv.bundle.configured() {
		at.Field("require_client_certificate").Fail("there is no CA to verify clients with", "add a validation context with trusted_ca")
	}
	if selector := common.GetCustomTlsCertificateSelector(); selector != nil {
		srv.minter = compileMinter(commonAt.Field("custom_tls_certificate_selector"), deps.Secrets, selector)
		if len(srv.certificates) > 0 || srv.requireSNI {
			commonAt.Fail("certificates and require_sni have no effect beside a certificate selector", "remove them")
		}
	} else if len(srv.certificates) == 0 {
		commonAt.Fail("a server needs a certificate", "set tls_certificates or tls_certificate_sds_secret_configs")
	}
	srv.stapling.check(at.Field("ocsp_staple_policy"), srv)
	return srv
}

// Handshake turns conn into a TLS connection. If that fails, it closes conn, and logs and counts the failure.
func (srv *Server) Handshake(ctx context.Context, conn *message.Conn) error {
	raw, h := conn.Conn, &serverHandshake{server: srv, chosen: srv.certificates, filterState: conn.State}
	secured, f := h.run(ctx, raw)
	if f != nil {
		raw.Close()
		h.report(f, addressOf(raw))
		return f
	}
	conn.Conn = secured
	h.Succeeded(conn, secured.ConnectionState())
	return nil
}

func (srv *Server) currentState() (*serverState, *failure) {
	trust, missing, ok := srv.bundle.load()
	if !ok {
		return nil, missingSecret(missing)
	}
	loaded := make([]*secret.Certificate, len(srv.certificates))
	for i, handle := range srv.certificates {
		if loaded[i], ok = handle.Load(); !ok {
			return nil, missingSecret(handle.Name())
		}
	}
	var keys *secret.TicketKeys
	if handle := srv.tickets.keys; handle != nil {
		if keys, ok = handle.Load(); !ok {
			return nil, missingSecret(handle.Name())
		}
	}
	state := srv.state.Load()
	if state == nil || state.trust != trust || state.sharedKeys != keys || !slices.Equal(state.certificates, loaded) {
		state = &serverState{certificates: loaded, trust: trust, sharedKeys: keys, verifier: newVerifier(trust.merged(), client, false)}
		if keys != nil {
			state.ticketKeys.SetSessionTicketKeys(deriveTicketKeys(keys, loaded))
		}
		srv.state.Store(state)
	}
	if state.verifier.defect != "" {
		return nil, unusableBundle(state.verifier.defect)
	}
	return state, nil
}

// serverHandshake is one handshake, and what it learns on the way.
type serverHandshake struct {
	server      *Server
	state       *serverState
	filterState message.State

	// greeted is true once a ClientHello has come.
	greeted bool
	sni     string
	// chosen narrows to the handle of presented.
	chosen    certificates
	presented *tls.Certificate
	// sessionStart is when the session that the client offers began.
	sessionStart time.Time
}

// Succeeded counts the handshake, and records in conn what it settled.
func (h *serverHandshake) Succeeded(conn *message.Conn, state tls.ConnectionState) {
	h.server.reporter.succeeded(state)
	conn.TLS, conn.ServerName, conn.LocalCertificate = &state, state.ServerName, h.presented
	// By the bundle that judged this client, which a rotation may since have replaced.
	conn.PeerVerified = len(state.PeerCertificates) > 0 && !acceptsUntrusted(h.state.verifier.trust)
}

func (h *serverHandshake) report(f *failure, peer string) {
	// Port scans and TCP health checks are not worth a warning.
	routine := f.kind == abandoned || f.kind == hungUp || f.kind == timedOut && !h.greeted
	h.server.reporter.failed(f, routine, slog.String("client", peer), nameAttr("sni", clip(h.sni)),
		h.chosen.attr("server_certificate"), h.server.bundle.attr())
}

func (h *serverHandshake) run(ctx context.Context, raw net.Conn) (conn *tls.Conn, f *failure) {
	if h.state, f = h.server.currentState(); f != nil {
		return nil, f
	}
	cfg := h.server.params.config()
	cfg.GetConfigForClient = h.configure
	conn = tls.Server(raw, cfg)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, diagnose(ctx, err, client)
	}
	return conn, nil
}

func (h *serverHandshake) configure(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	srv := h.server
	h.greeted, h.sni = true, hello.ServerName
	if err := h.choose(hello); err != nil {
		return nil, err
	}

	cfg := srv.params.config()
	cfg.Certificates = []tls.Certificate{*h.presented}
	// With no protocol in common Envoy goes on without one, where crypto/tls would refuse.
	if slices.ContainsFunc(hello.SupportedProtos, func(p string) bool { return slices.Contains(srv.params.alpn, p) }) {
		cfg.NextProtos = srv.params.alpn
	}
	// A session without a server name could otherwise be resumed for another destination.
	cfg.SessionTicketsDisabled = srv.tickets.disabled || srv.minter != nil && h.sni == ""
	cfg.WrapSession, cfg.UnwrapSession = h.sealTicket, h.openTicket
	if srv.bundle.configured() {
		h.askForCertificate(cfg)
	}
	return cfg, nil
}

func (h *serverHandshake) choose(hello *tls.ClientHelloInfo) (err error) {
	srv := h.server
	if srv.minter != nil {
		h.presented, err = srv.minter.certificate(h.filterState, h.sni)
		return err
	}
	index, named := chooseCertificate(h.state.certificates, hello, srv.fullScan, srv.stapling)
	if srv.requireSNI && !named {
		return &failure{refusedBy: us, reason: fmt.Sprintf("require_sni is set, and no certificate is for the server name %q", clip(h.sni))}
	}
	h.chosen = srv.certificates[index : index+1]
	h.presented, err = srv.staple(h.state.certificates[index], hello)
	return err
}

func (h *serverHandshake) askForCertificate(cfg *tls.Config) {
	v := h.state.verifier
	cfg.ClientAuth = tls.RequestClientCert
	if h.server.requireCertificate || v.demandsCertificate() {
		cfg.ClientAuth = tls.RequireAnyClientCert
	}
	if t := v.trust; len(t.RootCerts) > 0 && t.TrustDomains == nil && !t.AcceptUntrusted && !t.HidesRoots {
		cfg.ClientCAs = t.Roots // Only so that the client is told their names.
	}
	cfg.VerifyConnection = func(peer tls.ConnectionState) error {
		if len(peer.PeerCertificates) == 0 {
			return nil // ClientAuth has allowed it.
		}
		return v.verify(peer.PeerCertificates, expectedName{})
	}
}

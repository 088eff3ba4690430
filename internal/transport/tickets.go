package transport

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"time"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
)

// tickets says how a server lets sessions resume.
type tickets struct {
	disabled bool
	// keys is nil if the server makes its own.
	keys *secret.Handle[secret.TicketKeys]
	// lifetime is zero to leave that to crypto/tls.
	lifetime time.Duration
}

func compileTickets(s compile.Scope, store *secret.Store, cfg *tlsv3.DownstreamTlsContext) tickets {
	t := tickets{
		disabled: cfg.GetDisableStatelessSessionResumption(),
		lifetime: compile.Duration(cfg.GetSessionTimeout(), 0).Truncate(time.Second),
	}
	if inline := cfg.GetSessionTicketKeys(); inline != nil {
		t.keys = store.InlineTicketKeys(s.Field("session_ticket_keys"), inline)
	} else if named := cfg.GetSessionTicketKeysSdsSecretConfig(); named != nil {
		t.keys = store.TicketKeys(s.Field("session_ticket_keys_sds_secret_config"), named)
	}
	return t
}

// deriveTicketKeys mixes in whom the certificates name, so that servers which share keys
// resume each other's sessions only if they stand for the same names.
func deriveTicketKeys(shared *secret.TicketKeys, certs []*secret.Certificate) (keys [][sha256.Size]byte) {
	for _, material := range shared.Keys() {
		mac := hmac.New(sha256.New, material[:])
		for _, cert := range certs {
			leaf := cert.TLS().Leaf
			_, _ = fmt.Fprintf(mac, "%x %x %q %q %q\n", leaf.RawIssuer, leaf.RawSubject, leaf.DNSNames, leaf.URIs, leaf.IPAddresses)
		}
		keys = append(keys, [sha256.Size]byte(mac.Sum(nil)))
	}
	return keys
}

// sealTicket binds a session to its server name, since that chose the certificate, and to
// the time of its full handshake.
func (h *serverHandshake) sealTicket(conn tls.ConnectionState, session *tls.SessionState) ([]byte, error) {
	if !conn.DidResume {
		h.sessionStart = time.Now()
	}
	session.Extra = [][]byte{[]byte(h.sni), binary.BigEndian.AppendUint64(nil, uint64(h.sessionStart.UnixMilli()))}
	return h.state.ticketKeys.EncryptTicket(conn, session)
}

// openTicket returns no session, and so asks for a full handshake, unless the ticket is ours and current.
func (h *serverHandshake) openTicket(ticket []byte, conn tls.ConnectionState) (*tls.SessionState, error) {
	const timeSize = 8
	session, err := h.state.ticketKeys.DecryptTicket(ticket, conn)
	if session == nil || len(session.Extra) != 2 || string(session.Extra[0]) != h.sni || len(session.Extra[1]) != timeSize {
		return nil, err
	}
	h.sessionStart = time.UnixMilli(int64(binary.BigEndian.Uint64(session.Extra[1])))
	if limit := h.server.tickets.lifetime; limit > 0 && time.Since(h.sessionStart) >= limit {
		return nil, nil
	}
	return session, nil
}

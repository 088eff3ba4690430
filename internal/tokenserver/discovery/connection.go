package discovery

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/endpoint"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// hangUpDelay lets a stream's last words out before its connection is closed.
const hangUpDelay = 250 * time.Millisecond

// attesting is transport credentials that keep what each connection shows of its peer.
type attesting struct {
	credentials.TransportCredentials
	endpoint endpoint.Endpoint
}

func (a attesting) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := a.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	c := &connection{raw: raw, shown: a.endpoint.Evidence(raw)}
	if secured, ok := info.(credentials.TLSInfo); ok {
		c.shown.Chain = secured.State.PeerCertificates
	}
	return conn, c, nil
}

func (a attesting) Clone() credentials.TransportCredentials {
	return attesting{a.TransportCredentials.Clone(), a.endpoint}
}

type connection struct {
	raw   net.Conn
	shown identity.Evidence
	// trusted is true if any stream has been let in.
	trusted atomic.Bool
	closing sync.Once
}

func (*connection) AuthType() string { return "sendling" }

// hangUp makes the client shake hands again, with whatever certificate it has by then.
func (c *connection) hangUp() {
	c.closing.Do(func() { _ = c.raw.SetReadDeadline(time.Now().Add(hangUpDelay)) })
}

// visit is a caller on a connection.
type visit struct {
	caller *access.Caller
	conn   *connection
	// bearer is true if the caller sent a token.
	bearer bool
}

// admit returns both a visit and an error for a caller whose credential is bad, and who is to be
// told to give up what it holds.
func (s *Service) admit(ctx context.Context) (*visit, error) {
	from, _ := peer.FromContext(ctx)
	conn := from.AuthInfo.(*connection)
	shown := conn.shown
	shown.Bearer = endpoint.Bearer(metadata.ValueFromIncomingContext(ctx, "authorization"))
	caller, err := s.door.Admit(ctx, shown)
	if caller == nil {
		return nil, status.Error(codes.ResourceExhausted, err.Error())
	}
	v := &visit{caller, conn, shown.Bearer != ""}
	if err == nil {
		conn.trusted.Store(true)
		return v, nil
	}
	// A certificate that has lapsed during this connection may have been replaced since.
	_, ofCertificate := errors.AsType[*identity.CertificateError](err)
	if errors.Is(err, identity.ErrUnavailable) || ofCertificate && conn.trusted.Load() {
		caller.Leave()
		return nil, v.explain(err)
	}
	return v, v.explain(err)
}

// explain leaves the details to the audit log.
func (v *visit) explain(refusal error) error {
	if errors.Is(refusal, identity.ErrUnavailable) {
		return status.Error(codes.Unavailable, identity.ErrUnavailable.Error())
	}
	if _, ok := errors.AsType[*identity.CertificateError](refusal); ok {
		v.conn.hangUp()
		return status.Error(codes.Unauthenticated, "the client certificate is not accepted; the token server's audit log says why")
	}
	return status.Error(codes.Unauthenticated, "the bearer token is not accepted; the token server's audit log says why")
}

func (v *visit) expired() bool {
	end := v.caller.Identity().Expires
	return !end.IsZero() && time.Until(end) <= 0
}

// lapse ends a stream whose credential has expired.
func (v *visit) lapse() error {
	if chain := v.conn.shown.Chain; len(chain) > 0 && time.Until(chain[0].NotAfter) <= 0 {
		v.conn.hangUp()
	}
	return status.Error(codes.Unauthenticated, "the caller's credential has expired; connect again with a new one")
}

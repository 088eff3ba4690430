// Package connection is how a source reaches its server: always with the CA and the client
// certificate that are current, never through a proxy, and following no redirect.
package connection

import (
	"cmp"
	"context"
	"net"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	sockets "github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/source"
)

const defaultTimeout = 10 * time.Second

// Supplier gives the current CA bundle or certificate, and the same pointer until that
// changes. A [*source.Feed] is one.
type Supplier interface {
	Need() (*source.Value, error)
}

// optional gives nil in place of an error.
type optional struct{ Supplier }

func (o optional) Need() (*source.Value, error) {
	value, _ := o.Supplier.Need()
	return value, nil
}

// Settings define a connection. Each may be left out.
type Settings struct {
	// CA gives a bundle. The default is the system's roots.
	CA                Supplier
	ClientCertificate Supplier
	// ServerName is a host name or a SPIFFE ID. The default is the host that is called.
	ServerName     string
	Timeout        time.Duration
	AllowPlaintext bool
	PacketMark     uint32
}

// Connection is a way to a server. It is safe for concurrent use, and holds nothing that
// needs closing before its first request.
type Connection struct {
	settings Settings
	// cluster, unless it is empty, carries every request.
	cluster  string
	clusters source.Clusters
	// public is true if requests hold no secret, and are meant to be in plaintext.
	public bool

	// sockets' mutex guards the rest.
	sockets  *Sockets
	material material
	current  *generation
	closed   bool
}

// New returns a connection whose settings come from elsewhere than a source's definition.
func New(settings Settings) *Connection {
	settings.Timeout = cmp.Or(settings.Timeout, defaultTimeout)
	return &Connection{settings: settings, sockets: new(Sockets)}
}

// Share makes the connection take its sockets from shared. It must precede the first request.
func (c *Connection) Share(shared *Sockets) { c.sockets = shared }

// Compile compiles cfg, which may be nil, at c, the position of the connection field. Its CA and
// certificate become inputs of the source. It never returns nil.
func Compile(c source.Context, cfg *secretsv1.Connection) *Connection {
	conn := New(CompileSettings(c, cfg))
	if cfg.GetCluster() == "" {
		return conn
	}
	at := c.Field("cluster")
	switch {
	case c.Clusters() == nil:
		at.Fail("the token server has no clusters", "remove it; ca, client_certificate and server_name set up TLS")
	case hasTLS(conn.settings):
		at.Fail("the cluster's transport_socket decides on TLS", "remove either cluster, or ca, client_certificate and server_name")
	case cfg.GetPacketMark() != 0:
		at.Fail("the cluster's upstream_bind_config decides on the mark", "remove either cluster or packet_mark")
	default:
		c.Clusters().Expect(at.Scope, cfg.GetCluster())
		c.Through(cfg.GetCluster())
	}
	conn.cluster, conn.clusters = cfg.GetCluster(), c.Clusters()
	return conn
}

// CompileSettings is [Compile] for a caller that has defaults of its own to add. It passes over cluster.
func CompileSettings(c source.Context, cfg *secretsv1.Connection) Settings {
	settings := Settings{ServerName: cfg.GetServerName(), Timeout: cfg.GetTimeout().AsDuration(), AllowPlaintext: cfg.GetAllowPlaintext()}
	settings.PacketMark = cfg.GetPacketMark()
	if cfg.GetCa() != nil {
		settings.CA = c.Field("ca").Bundle(cfg.GetCa())
	}
	if cfg.GetClientCertificate() != nil {
		settings.ClientCertificate = c.Field("client_certificate").Certificate(cfg.GetClientCertificate())
		if c.Optional(cfg.GetClientCertificate()) {
			settings.ClientCertificate = optional{settings.ClientCertificate}
		}
	}
	if cfg.GetTimeout() != nil && settings.Timeout <= 0 {
		c.Field("timeout").Fail("no request could finish in this time", "give a longer one, such as 10s")
	}
	checkServerName(c.Scope.Field("server_name"), settings)
	return settings
}

func checkServerName(s compile.Scope, settings Settings) {
	if !strings.ContainsAny(settings.ServerName, "/ ") {
		return
	}
	if _, err := spiffeid.FromString(settings.ServerName); err != nil {
		s.Fail("this is neither a host name nor a SPIFFE ID", "write it like idp.example.com or spiffe://example.org/idp")
	} else if settings.CA == nil {
		s.Fail("the system's roots do not vouch for a SPIFFE ID", "give its trust bundle as ca")
	}
}

func hasTLS(settings Settings) bool {
	return settings.CA != nil || settings.ClientCertificate != nil || settings.ServerName != ""
}

// Timeout returns the time that one call may take.
func (c *Connection) Timeout() time.Duration { return c.settings.Timeout }

// Dial opens a socket that carries the packet mark.
func (c *Connection) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return sockets.MarkedDialer(c.settings.PacketMark).DialContext(ctx, network, address)
}

// Close closes each socket once no request uses it. No further request can be made.
func (c *Connection) Close() {
	c.sockets.mu.Lock()
	defer c.sockets.mu.Unlock()
	c.closed = true
	c.replace(nil)
}

// Package istioca gets a workload's certificate from Istio's CA, and renews it with whichever
// of its credentials is still valid.
package istioca

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/metadata"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

const (
	defaultLifetime = 24 * time.Hour
	anyTrustDomain  = "spiffe://*/"
)

// Drivers returns istio_ca.
func Drivers() []source.Driver { return []source.Driver{source.NewDriver("istio_ca", plan)} }

func plan(c source.Context, cfg *secretsv1.IstioCa) source.Plan {
	r := &renewer{
		address:    cfg.GetAddress(),
		connection: connection.Compile(c.Field("connection"), cfg.GetConnection()),
		headers:    compileHeaders(c.Scope, cfg),
		lifetime:   compile.Duration(cfg.GetLifetime(), defaultLifetime),
		identity:   cfg.GetIdentity(),
		state:      stateFolder(c.File(cfg.GetStateDirectory())),
		log:        c.Log().With("component", "secret", "ca", cfg.GetAddress()),
	}
	r.secretHeaders = compileSecretHeaders(c.Field("secret_headers"), cfg.GetSecretHeaders(), r.headers)
	var err error
	if r.host, _, err = net.SplitHostPort(r.address); err != nil || r.host == "" || strings.Contains(r.address, "/") {
		c.Field("address").Fail("this is not a host and a port", "write it like istiod.istio-system.svc:15012")
	}
	if cfg.GetConnection().GetCluster() != "" || cfg.GetConnection().GetAllowPlaintext() {
		c.Field("connection").Fail("the CA is called directly, and only over TLS", "remove cluster and allow_plaintext")
	}
	if r.lifetime < time.Second {
		c.Field("lifetime").Fail("it is less than a second", "give a longer time, such as 24h")
	}
	if _, err := spiffeid.FromString(strings.Replace(r.identity, anyTrustDomain, "spiffe://any/", 1)); r.identity != "" && err != nil {
		c.Field("identity").Failf("write it like spiffe://cluster.local/ns/shop/sa/cart", "this is not a SPIFFE ID: %v", err)
	}
	switch {
	case cfg.GetToken() != nil:
		r.token = c.Field("token").Text(cfg.GetToken())
	case r.state == "" && cfg.GetConnection().GetClientCertificate() == nil:
		c.Fail("nothing would tell the CA who is asking", "set token")
	}
	return source.Plan{Gives: source.Certificate, HasRoots: true, Follow: r.restore, Fetch: r.renew, Close: r.connection.Close}
}

func compileHeaders(s compile.Scope, cfg *secretsv1.IstioCa) metadata.MD {
	headers := metadata.Pairs("clusterid", cmp.Or(cfg.GetClusterId(), "Kubernetes"))
	if !httpguts.ValidHeaderFieldValue(cfg.GetClusterId()) {
		s.Field("cluster_id").Fail("it cannot be a header's value", "remove control characters")
	}
	for _, name := range slices.Sorted(maps.Keys(cfg.GetHeaders())) {
		at, value := s.Field("headers").Key(name), cfg.GetHeaders()[name]
		switch name = compile.HeaderName(at, name); {
		case name == "authorization" || name == "clusterid":
			at.Fail("this header has a field of its own", "use token or cluster_id")
		case !httpguts.ValidHeaderFieldValue(value):
			at.Fail("it cannot be a header's value", "remove control characters")
		}
		headers.Set(name, value)
	}
	return headers
}

func compileSecretHeaders(c source.Context, sources map[string]*secretsv1.Source, plain metadata.MD) map[string]*source.Feed {
	feeds := make(map[string]*source.Feed)
	for _, key := range slices.Sorted(maps.Keys(sources)) {
		at := c.Key(key)
		name := compile.HeaderName(at.Scope, key)
		if name == "authorization" || plain[name] != nil || feeds[name] != nil {
			at.Fail("token, cluster_id or another entry sets this header already", "keep one of them")
		}
		feeds[name] = at.Text(sources[key])
	}
	return feeds
}

package shortfile

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support/spelling"
)

// upstream is a compiled entry of upstreams.
type upstream struct {
	*egressv1.Upstream
	at      compile.Scope
	pattern pattern
	// rules is nil if every request is allowed.
	rules       *rbacv3.RBAC
	credentials []credential
	clusters    clusterNames
	// admitted are the callers that its routes name: its own, or else all of the file's, so that
	// a reload which removes one shuts it out of its open tunnels too.
	admitted []string
	// refused are the addresses that its host may not resolve to.
	refused []netip.Prefix
}

// intercepted reports whether the proxy needs to see the requests.
func (u *upstream) intercepted() bool {
	return len(u.credentials) > 0 || u.rules != nil || u.GetClientCert() != nil
}

// name tells the entry from every other.
func (u *upstream) name() string {
	if len(u.GetCallers()) == 0 {
		return u.pattern.String()
	}
	return u.pattern.String() + "/" + strings.Join(slices.Sorted(slices.Values(u.GetCallers())), ",")
}

// secretNames lists the secrets that the entry's requests carry.
func (u *upstream) secretNames() (names []string) {
	for _, credential := range u.credentials {
		for _, name := range credential.secrets {
			if name != "" && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// clusterName holds the host and all that is presented to it. In a reload, no route can then
// meet a cluster with other credentials than those that its rules were written for.
func (u *upstream) clusterName() string {
	presented := u.secretNames()
	if cert := u.GetClientCert(); cert != nil {
		presented = append(presented, cert.GetSecret()+cert.GetCert())
	}
	if len(presented) == 0 {
		return "upstream/" + u.name()
	}
	return "upstream/" + u.name() + "/as/" + strings.Join(presented, "+")
}

// Recipient returns the host to which a cluster presents a secret, or "" if it does not.
func Recipient(cluster, secret string) string {
	entry, presented, _ := strings.Cut(strings.TrimPrefix(cluster, "upstream/"), "/as/")
	if !strings.Contains("+"+presented+"+", "+"+secret+"+") && !strings.Contains("+"+presented, "+"+secret+"/") {
		return ""
	}
	host, _, _ := strings.Cut(entry, "/")
	return host
}

// Intermediary returns the parent proxy or HBONE peer to which a cluster presents a secret, or "" if it does not.
func Intermediary(cluster *clusterv3.Cluster, secret string) string {
	parent, peer, socket := new(parentv1.Proxy), new(hbonev1.Upstream), cluster.GetTransportSocket().GetTypedConfig()
	switch {
	case socket.UnmarshalTo(parent) == nil && parent.GetPassword().GetName() == secret:
		return parent.GetAddress()
	case socket.UnmarshalTo(peer) == nil && peer.GetBearerToken().GetName() == secret:
		return fmt.Sprint(peer.GetPeerAddress(), peer.GetPeerIdentities())
	}
	return ""
}

func (c *compiler) compileUpstreams(s compile.Scope) (upstreams []*upstream) {
	if len(c.file.GetUpstreams()) == 0 {
		s.Warn("none is listed, so every request is refused")
	}
	for i, cfg := range c.file.GetUpstreams() {
		u, ok := c.compileUpstream(s.Index(i), cfg)
		if !ok {
			continue
		}
		if other := slices.IndexFunc(upstreams, u.overlaps); other >= 0 {
			u.at.Field("host").Failf("merge the two, or give each its own callers", "%s is also the host of %s", u.pattern, upstreams[other].at.Path())
			continue
		}
		c.addClusters(u)
		upstreams = append(upstreams, u)
	}
	return upstreams
}

func (c *compiler) compileUpstream(s compile.Scope, cfg *egressv1.Upstream) (u *upstream, ok bool) {
	u = &upstream{Upstream: cfg, at: s, rules: compileRules(s.Field("allow"), cfg.GetAllow()), credentials: c.compileCredentials(s, cfg)}
	defaultPort := "443"
	if cfg.GetPlaintext() {
		defaultPort = "80"
	}
	if u.pattern, ok = parsePattern(s.Field("host"), cfg.GetHost(), defaultPort); ok {
		u.checkExposure()
		u.refused = u.refusedRanges()
	}
	callers := slices.Sorted(maps.Keys(c.file.GetCallers()))
	if u.admitted = cfg.GetCallers(); len(u.admitted) == 0 {
		u.admitted = callers
	}
	for i, name := range cfg.GetCallers() {
		if slices.Contains(callers, name) {
			continue
		}
		fix := "define it under the file's callers"
		if near, ok := spelling.Nearest(name, callers); ok {
			fix = fmt.Sprintf("did you mean %q?", near)
		}
		s.Field("callers").Index(i).Failf(fix, "no caller is named %q", name)
	}
	return u, ok
}

// checkExposure refuses what would send a credential further than its owner can have meant, or
// would have no effect.
func (u *upstream) checkExposure() {
	s, hasCA := u.at, u.GetCa()+u.GetCaSecret() != ""
	if (len(u.credentials) > 0 || u.GetClientCert() != nil) && u.pattern.hasWildHost() && strings.Count(u.pattern.host, ".") < 2 {
		s.Field("host").Fail("anyone can have a host that matches, and would get the credential", "name the host, or a domain of its owner's")
	}
	switch {
	case u.GetPlaintext() && (hasCA || u.GetClientCert() != nil):
		s.Field("plaintext").Fail("a CA and a client certificate need TLS", "remove either this or them")
	case !u.GetPlaintext() && u.pattern.port == "80" && u.intercepted():
		s.Field("host").Fail("this entry would speak TLS to port 80", "use the host's TLS port or, if the network can be trusted, add plaintext: true")
	case hasCA && !u.intercepted() && u.GetLocalPort() == "":
		s.Warn("tunnels to this host are passed through, so its clients verify it themselves and not by this CA; to intercept them, add allow: [/**]")
	}
}

// overlaps reports whether no request could tell which of two entries it is for.
func (u *upstream) overlaps(other *upstream) bool {
	if u.pattern != other.pattern {
		return false
	}
	return len(u.GetCallers())+len(other.GetCallers()) == 0 ||
		slices.ContainsFunc(u.GetCallers(), func(name string) bool { return slices.Contains(other.GetCallers(), name) })
}

package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"
)

func rbacHTTP(name string, fields ...string) string {
	return extension(name, "filters.http.rbac.v3.RBAC", fields...)
}

func rbacRules(action, name, permission, principal string) string {
	return fmt.Sprintf("{action: %s, policies: {%s: {permissions: [%s], principals: [%s]}}}", action, name, permission, principal)
}

func rbacPath(prefix string) string { return "{url_path: {path: {prefix: " + prefix + "}}}" }

const rbacAny = "{any: true}"

func TestRBACAllowsDeniesShadowsAndLogs(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	const format = "%REQ(:PATH)% %RESPONSE_CODE_DETAILS% %DYNAMIC_METADATA(envoy.filters.http.rbac:enforced_effective_policy_id)% " +
		"%DYNAMIC_METADATA(envoy.filters.http.rbac:dry_shadow_engine_result)% %DYNAMIC_METADATA(envoy.common:access_log_hint)%\n"
	perRoute := func(prefix, fields string) string {
		return mapping("match: {prefix: "+prefix+"}", "route: {cluster: up}", "typed_per_filter_config: {allow: "+typed("filters.http.rbac.v3.RBACPerRoute", fields)+"}")
	}
	p := startProxy(t, gateway(listener{
		filters: []string{
			rbacHTTP("log", "rules_stat_prefix: log_", "rules: "+rbacRules("LOG", "noted", rbacPath("/api/old"), rbacAny)),
			rbacHTTP("deny", "rules_stat_prefix: deny_", "rules: "+rbacRules("DENY", "no admin", rbacPath("/api/admin"), rbacAny)),
			rbacHTTP("allow", "track_per_rule_stats: true", "shadow_rules_stat_prefix: dry_",
				"rules: "+rbacRules("ALLOW", "api", rbacPath("/api"), "{direct_remote_ip: {address_prefix: 127.0.0.0, prefix_len: 8}}"),
				"shadow_rules: "+rbacRules("DENY", "old", rbacPath("/api/old"), rbacAny)),
		},
		routes:  []string{perRoute("/health", ""), perRoute("/api/shut", "rbac: {rules: {}}"), "{match: {prefix: /}, route: {cluster: up}}"},
		manager: "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(format)+"}")),
	}, u.cluster(h1)))

	c := p.client(h1)
	for _, tt := range []struct {
		path    string
		allowed bool
		logged  string
	}{
		{"/api/new", true, "via_upstream api allowed false"},
		{"/api/old", true, "via_upstream api denied true"},
		{"/health", true, "via_upstream - - false"},
		{"/other", false, "rbac_access_denied_matched_policy[none] - allowed false"},
		{"/api/admin", false, "rbac_access_denied_matched_policy[no_admin] - - false"},
		{"/api/shut", false, "rbac_access_denied_matched_policy[none] - - false"},
	} {
		if tt.allowed {
			c.get(tt.path).want(t, 200, "ok")
		} else {
			c.get(tt.path).want(t, 403, "RBAC: access denied")
		}
		wantEqual(t, "access log", p.stdout.waitLine(t, tt.path+" "), tt.path+" "+tt.logged+"\n")
	}
	wantEqual(t, "requests upstream", len(u.seen()), 3)
	for name, want := range map[string]int{
		"allowed": 2, "denied": 2, "deny_.denied": 1, "log_.allowed": 6, "dry_.shadow_allowed": 2, "dry_.shadow_denied": 1,
		"policy.api.allowed": 2, "dry_.policy.old.shadow_denied": 1,
	} {
		wantEqual(t, name, p.stat("http.in.rbac."+name), want)
	}
}

func TestRBACReadsTheClaimsOfAVerifiedJWT(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	key := idp.publishKey("a")
	alice := "{metadata: {filter: envoy.filters.http.jwt_authn, path: [{key: payload}, {key: sub}], value: {string_match: {exact: alice}}}}"
	filters := append(jwtFilter("{provider_name: idp}", idp.provider("", "payload_in_metadata: payload")), rbacHTTP("rbac", "rules: "+rbacRules("ALLOW", "alice", rbacAny, alice)))
	c := startProxy(t, gateway(listener{filters: filters}, u.cluster(h1), idp.cluster())).client(h2)
	c.get("/", "Authorization", idp.bearer(key, "alice", time.Hour)).want(t, 200, "ok")
	c.get("/", "Authorization", idp.bearer(key, "bob", time.Hour)).want(t, 403, "RBAC: access denied")
}

func TestNetworkRBACGoesByTheClientsCertificate(t *testing.T) {
	t.Parallel()
	u, ca := startUpstream(t, nil), newCA(t, "root")
	p := startProxy(t, gateway(listener{
		tls: "require_client_certificate: true, common_tls_context: " +
			mapping(inlineCertificate(issue(t, ca, "db.test")), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}"),
		network: extension("rbac", "filters.network.rbac.v3.RBAC", "stat_prefix: tcp.", "delay_deny: 0.01s",
			"rules: "+rbacRules("ALLOW", "pay", "{requested_server_name: {exact: db.test}}", `{authenticated: {principal_name: {exact: "spiffe://prod/pay"}}}`),
			"shadow_rules: {}") + ", " + extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: db", "cluster: up"),
	}, u.cluster(h1)))
	as := func(id string) *tls.Config {
		return &tls.Config{ServerName: "DB.test", RootCAs: ca.Pool(), Certificates: []tls.Certificate{issue(t, ca, "client", id).TLS}}
	}

	newClient(t, p.address("in"), h1, as("spiffe://prod/pay")).get("/").want(t, http.StatusOK, "ok")
	stranger := must(dialGate(t, p.address("in")).startTLS(as("spiffe://prod/web")))(t)
	got, _ := io.ReadAll(stranger)
	wantEqual(t, "what a stranger reads", string(got), "")
	wantEqual(t, "connections upstream", u.connections.Load(), 1)
	for name, want := range map[string]int{"allowed": 1, "denied": 1, "shadow_denied": 2} {
		wantEqual(t, name, p.stat("tcp.rbac."+name), want)
	}
}

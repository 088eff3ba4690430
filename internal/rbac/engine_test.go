package rbac

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"testing"

	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/message"
)

func newEngine(t *testing.T, text string) *Engine {
	t.Helper()
	resource := compiletest.NewResource(t)
	e := Compile(resource.Scope(), compiletest.Parse(t, &rbacv3.RBAC{}, text), Surroundings{})
	compiletest.Start(t, resource)
	return e
}

func policyText(name, permission, principal string) string {
	return fmt.Sprintf("policies { key: %q value { permissions { %s } principals { %s } } }", name, permission, principal)
}

func tcp(text string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(text)) }

type socketFrom struct {
	net.Conn
	peer net.Addr
}

func (s socketFrom) RemoteAddr() net.Addr { return s.peer }

func newRequest(t *testing.T) *message.Request {
	ca, err := devca.New("root")
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := ca.Issue(devca.Subject{CommonName: "pay", DNSNames: []string{"pay.test"}, URIs: []string{"spiffe://prod/pay"}})
	if err != nil {
		t.Fatal(err)
	}
	req := message.NewRequest(t.Context(), "GET", "api.test", "/a/b?c")
	req.Info.Conn = &message.Conn{
		Conn: socketFrom{peer: tcp("10.0.0.1:1")}, Remote: tcp("10.0.0.2:1"), Local: tcp("[2001:db8::1]:443"),
		ServerName: "api.test", TLS: &tls.ConnectionState{PeerCertificates: []*x509.Certificate{leaf.TLS.Leaf}},
	}
	req.Info.ClientIP = netip.MustParseAddr("10.0.0.3")
	req.Info.State = message.State{{Key: "who", Value: "pay"}, {Key: "from", Value: "192.0.2.1:80"}}
	req.Info.SetMetadata("jwt", "sub", structpb.NewStringValue("pay"))
	return req
}

// condition is a format, with a value for which it holds and one for which it does not.
type condition struct{ format, holds, fails string }

func TestEachConditionTellsRequestsApart(t *testing.T) {
	const metadata = `{ filter: "jwt" path { key: "sub" } value { string_match { exact: "%s" } } }`
	shared := []condition{
		{`header { name: ":method" string_match { exact: "%s" } }`, "GET", "PUT"},
		{`url_path { path { exact: "%s" } }`, "/a/b", "/a/b?c"},
		{`metadata ` + metadata, "pay", "web"},
		{`sourced_metadata { metadata_matcher ` + metadata + ` }`, "pay", "web"},
	}
	permissions := append([]condition{
		{`destination_ip { address_prefix: "%s" prefix_len { value: 32 } }`, "2001:db8::", "2001:db9::"},
		{`destination_port: %s`, "443", "444"},
		{`destination_port_range { start: 1 end: %s }`, "444", "443"},
		{`requested_server_name { exact: "%s" }`, "api.test", "web.test"},
		{`not_rule { destination_port: %s }`, "80", "443"},
		{`and_rules { rules { any: true } rules { destination_port: %s } }`, "443", "80"},
		{`or_rules { rules { destination_port: 1 } rules { destination_port: %s } }`, "443", "80"},
	}, shared...)
	const address, named = ` { address_prefix: "10.0.0.%s" prefix_len { value: 32 } }`, `authenticated { principal_name { exact: "%s" } }`
	principals := append([]condition{
		{"direct_remote_ip" + address, "1", "2"}, {"source_ip" + address, "2", "3"}, {"remote_ip" + address, "3", "1"},
		{named, "spiffe://prod/pay", "spiffe://prod/web"}, {named, "pay.test", "web.test"}, {named, "CN=pay", "pay"},
		{`filter_state { key: "%s" string_match { safe_regex { regex: ".*" } } }`, "who", "absent"},
		{`filter_state { key: "from" address_match { ranges { address_prefix: "%s" prefix_len { value: 24 } } } }`, "192.0.2.0", "192.0.3.0"},
		{`not_id { remote_ip` + address + ` }`, "1", "3"},
		{`and_ids { ids { authenticated {} } ids { remote_ip` + address + ` } }`, "3", "1"},
		{`or_ids { ids { not_id { any: true } } ids { remote_ip` + address + ` } }`, "3", "1"},
	}, shared...)

	req, dryRun := newRequest(t), message.NewRequest(t.Context(), "POST", "api.test", "/")
	try := func(list []condition, policy func(string) string) {
		for _, c := range list {
			for value, want := range map[string]bool{c.holds: true, c.fails: false} {
				text := policy(fmt.Sprintf(c.format, value))
				e := newEngine(t, text)
				if got := e.JudgeRequest(req).Allowed; got != want {
					t.Errorf("%s: allowed = %t", text, got)
				}
				if e.JudgeRequest(dryRun).Allowed && c.format[:3] != "not" {
					t.Errorf("%s allows a request of which nothing is known", text)
				}
			}
		}
	}
	try(permissions, func(text string) string { return policyText("p", text, "any: true") })
	try(principals, func(text string) string { return policyText("p", "any: true", text) })
}

func TestFirstPolicyByNameDecides(t *testing.T) {
	policies := policyText("c", "any: true", "any: true") + policyText("b", "any: true", "any: true") + policyText("a", "destination_port: 1", "any: true")
	req := newRequest(t)
	for text, want := range map[string]Verdict{
		"action: ALLOW " + policies: {Allowed: true, Matched: true, Policy: "b"},
		"action: DENY " + policies:  {Matched: true, Policy: "b"},
		"action: LOG " + policies:   {Allowed: true, Matched: true, Policy: "b", Logged: true},
		"action: ALLOW":             {},
		"action: DENY":              {Allowed: true},
		"action: LOG":               {Allowed: true},
	} {
		if got := newEngine(t, text).JudgeRequest(req); got != want {
			t.Errorf("%s = %+v, want %+v", text, got, want)
		}
	}
}

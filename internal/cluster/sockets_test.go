package cluster

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/compile/compiletest"
)

const plaintext = ` transport_socket { name: "raw_buffer" } `

func withHBONE(fields string) string {
	return ` transport_socket { name: "hbone" typed_config { [type.googleapis.com/sendling.hbone.v1.Upstream] {` + fields + "}}} "
}

func label(key, value string) string {
	return fmt.Sprintf(" fields { key: %q value { string_value: %q } } ", key, value)
}

func withMetadata(namespace, fields string) string {
	return fmt.Sprintf(" metadata { filter_metadata { key: %q value { %s } } } ", namespace, fields)
}

func matching(name, labels, socket string) string {
	return fmt.Sprintf(" transport_socket_matches { name: %q match { %s } %s } ", name, labels, socket)
}

func startSelfSignedServer(t *testing.T) net.Addr {
	server := newServer(t)
	server.StartTLS()
	return server.Listener.Addr()
}

func TestWhichSocketMatches(t *testing.T) {
	address := startSelfSignedServer(t)
	a, b := label("a", "1"), label("b", "2")
	sni := func(name string) string { return withTLS(fmt.Sprintf("sni: %q", name)) }
	labelled := matching("both", a+b, sni("both")) + matching("a", a, sni("a")) + matching("b", b, sni("b")) + sni("default")
	for name, tt := range map[string]struct{ more, endpoint, locality, want string }{
		"no labels":               {want: "default"},
		"another value":           {endpoint: label("a", "2"), want: "default"},
		"every label is needed":   {endpoint: b, want: "b"},
		"the first wins":          {endpoint: a + b, want: "both"},
		"by locality":             {locality: a, want: "a"},
		"endpoint over locality":  {endpoint: b, locality: a, want: "b"},
		"catch-all over locality": {more: matching("all", "", sni("all")), locality: a, want: "all"},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, labelled+tt.more+"load_assignment { endpoints {"+
				withMetadata(matchNamespace, tt.locality)+listed(address, withMetadata(matchNamespace, tt.endpoint))+"}}")
			if got := r.get("/sni"); got != tt.want {
				t.Errorf("the socket is %q, want %q", got, tt.want)
			}
			r.wantStats(map[string]int{tt.want + ".total_match_count": 1})
		})
	}
}

func TestAnEndpointThatChangesItsMatchLosesItsConnections(t *testing.T) {
	r, address := newDiscoveryRig(t), startServer(t)
	r.pushEDS(matching("secure", label("tls", "on"), withTLS("")))
	r.assign(address)
	r.get("/")
	check(t, r.tryAssign("endpoints {"+listed(address, withMetadata(matchNamespace, label("tls", "on")))+"}"))
	if _, err := r.send(r.request("/")); err == nil || !strings.Contains(err.Error(), "does not speak TLS") {
		t.Errorf("error = %v, want a failed handshake in place of the pooled plaintext connection", err)
	}
}

func TestHealthChecksUseTheMatchedSocket(t *testing.T) {
	secure, plain := startSelfSignedServer(t), startServer(t)
	on := label("tls", "on")
	endpoints := "load_assignment { endpoints {" + listed(secure, withMetadata(matchNamespace, on)) + listed(plain, "") + "}}"
	for criteria, healthy := range map[string][]net.Addr{"": {secure, plain}, "transport_socket_match_criteria {" + on + "}": {secure}} {
		r := newDiscoveryRig(t)
		r.push(matching("secure", on, withTLS("")) + endpoints + checks(`http_health_check { path: "/" } `+criteria, "seconds: 60"))
		r.wantStats(map[string]int{"membership_healthy": len(healthy)})
		r.wantOnly(healthy...)
	}
}

func TestCredentialWarningsSeeEverySocketInUse(t *testing.T) {
	injecting := withHTTP(useHTTP1 + withToken("t"))
	for config, want := range map[string]string{
		matching("m", label("a", "1"), withTLS("")) + withHBONE(""): "transport_socket_matches[0].transport_socket",
		matching("m", label("a", "1"), withHBONE("")):               "transport_socket",
		matching("m", label("a", "1"), plaintext) + withHBONE(""):   "transport_socket_matches[0].transport_socket",
		matching("m", "", plaintext) + withTLS(""):                  "",
		withHBONE(""):          "",
		withHBONE(withTLS("")): "transport_socket",
		originalDstType:        "type",
	} {
		var got string
		for _, note := range newRig(t).compile(config + injecting).resource.Notes() {
			got += string(note.Path)
		}
		if got != want {
			t.Errorf("%s is warned of at %q, want %q", config, got, want)
		}
	}
}

func TestAListenersCredentialIsWarnedOfMixedSockets(t *testing.T) {
	r := start(t, matching("m", label("a", "1"), withTLS("common_tls_context {"+trusting(newCA(t))+"}")))
	listener := compiletest.NewResource(t)
	listener.Scope().MarkCredential()
	r.manager.Require(listener.Scope(), "up")
	if notes := fmt.Sprint(listener.Notes()); !strings.Contains(notes, "in plaintext to some endpoints") {
		t.Errorf("notes = %s", notes)
	}
}

package cluster

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

func newCA(t *testing.T) *devca.CA {
	ca, err := devca.New("test CA")
	check(t, err)
	return ca
}

func issue(t *testing.T, ca *devca.CA, name string) *devca.Leaf {
	leaf, err := ca.Issue(devca.Subject{CommonName: name, DNSNames: []string{name}, IPs: []net.IP{net.IPv6loopback}})
	check(t, err)
	return leaf
}

func startTLSServer(t *testing.T, ca *devca.CA, clients tls.ClientAuthType, alpn ...string) net.Addr {
	server := newServer(t)
	server.TLS = &tls.Config{
		Certificates: []tls.Certificate{issue(t, ca, "*.example.test").TLS},
		ClientAuth:   clients,
		ClientCAs:    ca.Pool(),
		NextProtos:   alpn,
	}
	server.StartTLS()
	return server.Listener.Addr()
}

func trusting(ca *devca.CA) string {
	return fmt.Sprintf("validation_context { trusted_ca { inline_string: %q } }", ca.PEM())
}

func TestALPNChoosesTheProtocol(t *testing.T) {
	ca := newCA(t)
	for offered, want := range map[string]string{"h2": "HTTP/2.0", "http/1.1": "HTTP/1.1"} {
		r := start(t, at(startTLSServer(t, ca, tls.NoClientCert, offered))+withTLS("")+withHTTP("auto_config {}"))
		req := r.request("/proto")
		if got, err := r.send(req); got != want || req.Scheme != "https" {
			t.Errorf("a server with %s saw %q, %v, with scheme %s", offered, got, err, req.Scheme)
		}
	}
}

func TestNamesFromTheRequest(t *testing.T) {
	ca := newCA(t)
	r := start(t, at(startTLSServer(t, ca, tls.NoClientCert))+withTLS("common_tls_context {"+trusting(ca)+"}")+withHTTP(useHTTP1+
		`upstream_http_protocol_options { auto_sni: true auto_san_validation: true override_auto_sni_header: "X-Name" }`))
	const refused = "refused"
	for _, tt := range []struct{ authority, header, want string }{
		{"a.example.test", "", "a.example.test"},
		{"A.Example.Test:8443", "", "a.example.test"},
		{"a.example.test", "b.example.test", "b.example.test"},
		{"[::1]:443", "", ""},
		{"127.0.0.1", "", refused},
		{"a.other.test", "", refused},
		{"a.example.test", ":443", refused},
	} {
		req := r.request("/sni")
		req.Authority = tt.authority
		req.Header.Set("x-name", tt.header)
		got, err := r.send(req)
		if err != nil {
			got = refused
		}
		if got != tt.want {
			t.Errorf("%+v: got %q, %v", tt, got, err)
		}
	}
	r.wantStats(map[string]int{"upstream_cx_http1_total": 3})
}

func TestRefusedClientCertificateIsAConnectFailure(t *testing.T) {
	address := startTLSServer(t, newCA(t), tls.RequireAndVerifyClientCert, "h2", "http/1.1")
	eachProtocol(t, func(t *testing.T, protocol string) {
		r := start(t, at(address)+withTLS("")+withHTTP(protocol))
		for range 20 {
			_, err := r.send(r.request("/"))
			wantFailure(t, err, message.ConnectFailure, "TLS_error")
		}
		r.wantStats(map[string]int{"upstream_cx_total": 20, "upstream_cx_connect_fail": 20})
	})
	t.Run("opaque", func(t *testing.T) {
		conn, err := start(t, at(address)+withTLS("")).cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
		check(t, err)
		defer conn.Close()
		_, err = conn.Read(make([]byte, 1))
		wantFailure(t, err, message.ConnectFailure, "TLS_error")
	})
}

func TestRotationFailsNoRequest(t *testing.T) {
	ca := newCA(t)
	address := startTLSServer(t, ca, tls.RequireAndVerifyClientCert, "h2", "http/1.1")
	eachProtocol(t, func(t *testing.T, protocol string) {
		file := filepath.Join(t.TempDir(), "client.pem")
		rotate := func(name string) {
			leaf := issue(t, ca, name)
			check(t, os.WriteFile(file+".new", append(leaf.CertPEM, leaf.KeyPEM...), 0o600))
			check(t, os.Rename(file+".new", file))
		}
		rotate("first")
		r := start(t, at(address)+withHTTP(protocol)+withTLS(fmt.Sprintf(
			"common_tls_context { tls_certificates { certificate_chain { filename: %q } private_key { filename: %[1]q } } }", file)))

		var running sync.WaitGroup
		var stop atomic.Bool
		defer running.Wait()
		defer stop.Store(true)
		for range 4 {
			running.Go(func() {
				for !stop.Load() {
					if _, err := r.send(r.request("/peer")); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		for _, name := range []string{"second", "third"} {
			r.get("/peer")
			before := r.cluster.sockets[0].tls.Generation()
			rotate(name)
			r.eventually("the certificate is reloaded", func() bool { return r.cluster.sockets[0].tls.Generation() != before })
			for range 10 {
				if got := r.get("/peer"); got != name {
					t.Fatalf("the upstream saw %q after the rotation to %q", got, name)
				}
			}
		}
	})
}

func TestCredentialOverUnverifiedTLSEarnsAWarning(t *testing.T) {
	for config, want := range map[string]int{
		withTLS("") + withHTTP(useHTTP1+withToken("t")): 1,
		withTLS(""):                         0,
		withHTTP(useHTTP1 + withToken("t")): 0,
		withTLS("common_tls_context {"+trusting(newCA(t))+"}") + withHTTP(useHTTP1+withToken("t")): 0,
	} {
		if notes := start(t, config).resource.Notes(); len(notes) != want {
			t.Errorf("%s: notes = %v, want %d", config, notes, want)
		}
	}
}

func TestListenerThatInjectsIsWarnedOfUnverifiedTLS(t *testing.T) {
	tests := []struct {
		cluster string
		injects bool
		want    int
	}{
		{withTLS(""), true, 1},
		{withTLS(""), false, 0},
		{"", true, 0},
		{withTLS("common_tls_context {" + trusting(newCA(t)) + "}"), true, 0},
	}
	for _, tt := range tests {
		listener := compiletest.NewResource(t)
		if tt.injects {
			listener.Scope().MarkCredential()
		}
		start(t, tt.cluster).manager.Require(listener.Scope(), "up")
		if notes := listener.Notes(); len(notes) != tt.want {
			t.Errorf("%+v: notes = %v", tt, notes)
		}
	}
}

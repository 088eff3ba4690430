package e2e

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"encoding/base64"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ocsp"
)

// handshakeWith makes one request on a new connection. Reading the answer takes in any session ticket.
func handshakeWith(t *testing.T, address string, config *tls.Config) (tls.ConnectionState, error) {
	conn := tls.Client(dialRaw(t, address).TCPConn, config)
	defer conn.Close()
	if _, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"); err != nil {
		return tls.ConnectionState{}, err
	}
	answer, _ := io.ReadAll(conn)
	wantContains(t, "the answer", string(answer), "200 OK")
	return conn.ConnectionState(), nil
}

func TestHandshakeOptionsOfListeners(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "root")
	leaf, signer := issue(t, ca, "a.test"), must(tls.X509KeyPair(ca.PEM(), must(ca.KeyPEM())(t)))(t)
	staple := func(life time.Duration) []byte {
		answer := ocsp.Response{SerialNumber: leaf.TLS.Leaf.SerialNumber, ThisUpdate: time.Now().Add(-48 * time.Hour), NextUpdate: time.Now().Add(life)}
		return must(ocsp.CreateResponse(signer.Leaf, signer.Leaf, answer, signer.PrivateKey.(crypto.Signer)))(t)
	}
	current, expired := staple(time.Hour), staple(-time.Hour)
	serve := func(name, fields string, common ...string) listener {
		return listener{name: name, tls: joinNonEmpty([]string{fields, "common_tls_context: " + mapping(common...)}),
			routes: []string{"{match: {prefix: /}, direct_response: {status: 200}}"}}
	}
	stapling := func(name, policy string, response []byte) listener {
		return serve(name, "ocsp_staple_policy: "+policy, strings.Replace(inlineCertificate(leaf), "{",
			`{ocsp_staple: {inline_bytes: "`+base64.StdEncoding.EncodeToString(response)+`"}, `, 1))
	}
	asking := func(name, fields string) listener {
		return serve(name, "require_client_certificate: true", inlineCertificate(leaf), "validation_context: "+mapping("trusted_ca: "+inline(ca.PEM()), fields))
	}
	p := startProxy(t, bootstrap{listeners: []listener{
		stapling("current", "MUST_STAPLE", current), stapling("lenient", "LENIENT_STAPLING", expired),
		stapling("strict", "STRICT_STAPLING", expired), stapling("must", "MUST_STAPLE", expired),
		asking("telling", ""), asking("discreet", "suppress_client_ca_list: true"),
		serve("brief", "session_timeout: 1s", inlineCertificate(leaf)), serve("lasting", "session_timeout: 3600s", inlineCertificate(leaf)),
	}}.String())
	trusting := func() *tls.Config { return &tls.Config{ServerName: "a.test", RootCAs: ca.Pool()} }

	for name, want := range map[string][]byte{"current": current, "lenient": nil} {
		state := must(handshakeWith(t, p.address(name), trusting()))(t)
		wantEqual(t, name+" has the right staple", bytes.Equal(state.OCSPResponse, want), true)
	}
	for _, name := range []string{"strict", "must"} {
		_, err := handshakeWith(t, p.address(name), trusting())
		wantEqual(t, name+" refuses to go without a current staple", err != nil, true)
		p.waitLog("no current OCSP response", "listener="+name)
	}

	for name, want := range map[string]int{"telling": 1, "discreet": 0} {
		config, named := trusting(), -1
		config.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			named = len(request.AcceptableCAs)
			return &leaf.TLS, nil
		}
		must(handshakeWith(t, p.address(name), config))(t)
		wantEqual(t, "CAs named by "+name, named, want)
	}

	session := func(name string) (resumes func() bool) {
		address, config := p.address(name), trusting()
		config.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		must(handshakeWith(t, address, config))(t)
		return func() bool { return must(handshakeWith(t, address, config))(t).DidResume }
	}
	lasting, brief := session("lasting"), session("brief")
	eventually(t, "the brief session has ended", func() bool { return !brief() })
	wantEqual(t, "the older, lasting session resumes", lasting(), true)
}

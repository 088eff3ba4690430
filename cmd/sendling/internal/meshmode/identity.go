package meshmode

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"
)

const defaultTokenFile = "./var/run/secrets/tokens/istio-token"

// identity says where the workload's certificate comes from: CA, SPIFFESocket, SDSSocket or CertFile.
type identity struct {
	CA *server
	// Expected is the identity that the certificate must have, and ExpectedBy the variables that say so.
	Expected, ExpectedBy string
	Lifetime             time.Duration
	StateDirectory       string

	SPIFFESocket, SPIFFEID       string
	SDSSocket, SDSCluster        string
	CertFile, KeyFile, RootsFile string
}

func (e *environment) identity(w workload, caAddress setting) identity {
	id := identity{
		SPIFFESocket: e.text("SENDLING_SPIFFE_SOCKET"), SPIFFEID: e.text("SENDLING_SPIFFE_ID"),
		SDSSocket: strings.TrimPrefix(e.text("SENDLING_SDS_SOCKET"), "unix://"), SDSCluster: "sds",
		ExpectedBy: "PROXY_WORKLOAD_INFO or TRUST_DOMAIN",
		CertFile:   e.text("SENDLING_CERT_FILE"), KeyFile: e.text("SENDLING_KEY_FILE"), RootsFile: e.text("SENDLING_ROOTS_FILE"),
	}
	if id.SPIFFESocket == "" {
		e.idle("SENDLING_SPIFFE_SOCKET is not set", "SENDLING_SPIFFE_ID")
	}
	if files := e.first("SENDLING_CERT_FILE", "SENDLING_KEY_FILE", "SENDLING_ROOTS_FILE"); files.Value != "" && (id.CertFile == "" || id.RootsFile == "") {
		e.fail(files.Name, "a certificate needs its key and the mesh's roots",
			"set SENDLING_CERT_FILE and SENDLING_ROOTS_FILE, and SENDLING_KEY_FILE unless the first holds the key too")
	}
	others := slices.DeleteFunc([]string{"SENDLING_SPIFFE_SOCKET", "SENDLING_SDS_SOCKET", "SENDLING_CERT_FILE"},
		func(name string) bool { return e.text(name) == "" })
	if len(others) > 1 {
		e.fail(others[1], others[0]+" gives the certificate already", "keep one of them")
	}
	if len(others) > 0 {
		e.idle(others[0]+" takes the place of Istio's CA",
			append(e.withPrefix("CA_HEADER_"), "CA_ADDRESS", "CA_ROOT_CA", "ALT_CA_HOSTNAME", "SECRET_TTL", "TRUST_DOMAIN", "SENDLING_STATE_DIR")...)
		return id
	}
	id.CA = e.server("CA", caAddress)
	switch {
	case e.isEmpty("CA_ADDRESS"):
		e.fail("CA_ADDRESS", "it is empty, so nothing would give a certificate",
			"give istiod's address, or set SENDLING_SPIFFE_SOCKET, SENDLING_SDS_SOCKET or SENDLING_CERT_FILE")
	case !id.CA.TLS:
		e.fail(caAddress.Name, "the token would cross the network in plaintext", "use https://, and istiod's port 15012")
	}
	id.Expected = fmt.Sprintf("spiffe://%s/ns/%s/sa/%s", cmp.Or(e.text("TRUST_DOMAIN"), "*"), w.Namespace, w.ServiceAccount)
	id.Lifetime, id.StateDirectory = e.duration("SECRET_TTL", time.Second), e.text("SENDLING_STATE_DIR")
	return id
}

// token says where the token for istiod comes from.
type token struct {
	// Given is AUTH_TOKEN as a source, in YAML.
	Given    string
	Endpoint *tokenEndpoint
	Audience string
	// Used says that there is a token, and someone to show it to.
	Used bool
}

type tokenEndpoint struct {
	url     *url.URL
	Roots   setting
	Headers []header
}

// URL returns the one that gives a token for an audience.
func (t *tokenEndpoint) URL(audience string) string {
	asked := *t.url
	asked.RawQuery = strings.TrimPrefix(asked.RawQuery+"&audience="+url.QueryEscape(audience), "&")
	return asked.String()
}

func (e *environment) token(id identity, xds *server) token {
	t := token{Endpoint: e.tokenEndpoint(), Audience: cmp.Or(e.text("TOKEN_AUDIENCE"), "istio-ca")}
	switch given := e.text("AUTH_TOKEN"); {
	case given == "":
		// Where nothing else could bring a first certificate, the file is awaited.
		if exists(defaultTokenFile) || id.CA != nil && t.Endpoint == nil {
			t.Given = "{file: " + quote(defaultTokenFile) + "}"
		}
	case exists(given) || strings.HasPrefix(given, "/") || strings.HasPrefix(given, "./") || strings.HasPrefix(given, "../"):
		// A spent bootstrap token may have been deleted, and its path is no token.
		t.Given = "{file: " + quote(given) + "}"
	default:
		t.Given = "{env: AUTH_TOKEN}"
	}
	if id.CA == nil && (xds == nil || !xds.TLS) {
		e.idle("neither a CA nor a control plane is called with it", "AUTH_TOKEN", "TOKEN_AUDIENCE")
		return t
	}
	t.Used = t.Given != "" || t.Endpoint != nil
	return t
}

func (e *environment) tokenEndpoint() *tokenEndpoint {
	const name, prefix = "TOKEN_URL", "TOKEN_HEADER_"
	if e.text(name) == "" {
		e.idle(name+" is not set", append(e.withPrefix(prefix), "TOKEN_AUDIENCE", "TOKEN_ROOT_CA")...)
		return nil
	}
	parsed, err := url.Parse(e.text(name))
	if err != nil || parsed.Hostname() == "" || parsed.User != nil {
		e.fail(name, "this is not a URL, or it holds a password", "write it like https://tokens.example.com/identity, with secrets in "+prefix+"*")
		parsed = new(url.URL)
	}
	if parsed.Query().Has("audience") {
		e.fail(name, "it names an audience, which is added to each call", "remove that parameter, and set TOKEN_AUDIENCE")
	}
	ip, _ := netip.ParseAddr(parsed.Hostname())
	exposed := parsed.Scheme == "http" && !ip.IsLoopback() && parsed.Hostname() != "localhost"
	t := &tokenEndpoint{url: parsed, Roots: e.roots(e.first("TOKEN_ROOT_CA")), Headers: e.headers(prefix)}
	for i := range t.Headers {
		h := &t.Headers[i]
		// Neither a shell nor systemd takes a hyphen in a variable's name.
		h.Key = strings.ReplaceAll(h.Key, "_", "-")
		if h.Key == "metadata-flavor" || h.Key == "metadata" {
			h.Plain, h.Value = true, strings.TrimSpace(e.text(h.Variable))
		}
		if exposed && !h.Plain {
			e.fail(h.Variable, "it may be a secret, and would cross the network in plaintext", "give "+name+" as https://, or on loopback")
		}
	}
	return t
}

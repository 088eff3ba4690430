package meshmode

import (
	"cmp"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/mesh/follow"
)

const defaultRoots = "./var/run/secrets/istio/root-cert.pem"

// server is istiod, as the control plane or as the CA.
type server struct {
	// Origin is the variable that gives the address.
	Origin string
	Host   string
	Port   uint16
	TLS    bool
	// Roots has no value for the system's.
	Roots     setting
	OtherName setting
	Headers   []header
}

func (s *server) Address() string { return net.JoinHostPort(s.Host, strconv.Itoa(int(s.Port))) }

func (s *server) HasIP() bool {
	_, err := netip.ParseAddr(s.Host)
	return err == nil
}

// server reads the variables of XDS or of CA.
func (e *environment) server(kind string, address setting) *server {
	if e.text("KUBERNETES_SERVICE_HOST") != "" {
		address = address.or("istiod.istio-system.svc:15012")
	}
	text := address.or("localhost:15012").Value
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	s := &server{Origin: address.Name, OtherName: e.first("ALT_" + kind + "_HOSTNAME"), Headers: e.headers(kind + "_HEADER_")}
	for _, h := range s.Headers {
		if h.Key == "authorization" || h.Key == "clusterid" {
			e.fail(h.Variable, "this header has a variable of its own", "use AUTH_TOKEN or CLUSTER_ID")
		}
	}
	parsed, err := url.Parse(text)
	if err != nil {
		parsed = new(url.URL)
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), map[string]string{"https": "443", "http": "80"}[parsed.Scheme]), 10, 16)
	if err != nil || port == 0 || parsed.Hostname() == "" || strings.TrimSuffix(text, "/") != parsed.Scheme+"://"+parsed.Host ||
		parsed.Scheme != "https" && parsed.Scheme != "http" {
		e.fail(address.Name, "this is not a server's address", "write it like istiod.istio-system.svc:15012")
	}
	s.Host, s.Port, s.TLS = parsed.Hostname(), uint16(port), parsed.Scheme != "http"
	if s.TLS {
		s.Roots = e.roots(e.first(kind + "_ROOT_CA").or(defaultRoots))
	}
	return s
}

// roots turns a path or PEM text into a source, in YAML. SYSTEM gives none.
func (e *environment) roots(given setting) setting {
	switch {
	case given.Value == "" || given.Value == "SYSTEM" && !exists(given.Value):
		return setting{Name: given.Name}
	case strings.Contains(given.Value, "-----BEGIN"):
		return setting{given.Name, "{env: " + quote(given.Name) + "}"}
	}
	if _, err := compile.ReadFile(given.Value); err != nil {
		cause := "it names no readable file"
		if given.Value == defaultRoots {
			cause = "it is not set, and " + defaultRoots + " cannot be read"
		}
		e.fail(given.Name, cause, "give the path of the server's root certificate, its PEM text, or SYSTEM")
	}
	return setting{given.Name, "{file: " + quote(given.Value) + "}"}
}

// discovery says how the mesh is learned.
type discovery struct {
	// File, or else LOCAL_XDS, has a static mesh.
	File              string
	OnDemand          bool
	ClientCertificate bool
	MaxMessageSize    int
}

func (e *environment) discovery(proxy proxyConfig, w workload, listening ports) (*server, discovery) {
	d := discovery{
		File: e.text("LOCAL_XDS_PATH"), OnDemand: e.boolean("XDS_ON_DEMAND", false),
		ClientCertificate: e.boolean("SENDLING_XDS_CLIENT_CERTIFICATE", true), MaxMessageSize: follow.MaxMessageSize,
	}
	address, static := e.first("XDS_ADDRESS"), e.first("LOCAL_XDS_PATH", "LOCAL_XDS")
	switch {
	case static.Value == "" && e.isEmpty(address.Name):
		e.fail(address.Name, "it is empty, so nothing would describe the mesh", "give istiod's address, or set LOCAL_XDS_PATH")
		return nil, d
	case d.File != "" && e.text("LOCAL_XDS") != "":
		e.fail("LOCAL_XDS", "LOCAL_XDS_PATH is set too", "keep one of them")
	case static.Value != "" && (address.Value != "" || d.OnDemand):
		e.fail(static.Name, "a static mesh cannot also follow a control plane", "unset it, or XDS_ADDRESS and XDS_ON_DEMAND")
	case d.OnDemand && listening.Bound["dns"] != nil:
		e.fail("XDS_ON_DEMAND", "the DNS proxy needs the whole mesh", "unset it, or set ISTIO_META_DNS_CAPTURE=false")
	case d.OnDemand && w.IP == "" && w.Node == "":
		e.fail("XDS_ON_DEMAND", "istiod would never send our own workload", "set INSTANCE_IP to its address")
	}
	if static.Value != "" {
		e.idle("the mesh is static", append(e.withPrefix("XDS_HEADER_"), "XDS_ROOT_CA", "ALT_XDS_HOSTNAME")...)
		return nil, d
	}
	if address.Value == "" && proxy.DiscoveryAddress != "" {
		address = setting{"PROXY_CONFIG discoveryAddress", proxy.DiscoveryAddress}
	}
	s := e.server("XDS", address)
	if !s.TLS {
		e.note(address.Name, "without TLS the control plane is not verified, and is shown no token or certificate")
	}
	return s, d
}

package meshmode

import (
	"cmp"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/mesh/follow"
	"github.com/sendling/sendling/internal/secret"
)

// Where pilot-agent looks for what a Pod may have mounted.
const (
	workloadSocketDirectory = "./var/run/secrets/workload-spiffe-uds/"
	credentialSocket        = "./var/run/secrets/credential-uds/socket"
)

// lastRequestsTime is what requests under way get once the listeners have stopped.
const lastRequestsTime = 5 * time.Second

// agent is the part of the settings that only a gateway or a waypoint has.
type agent struct {
	Locality locality
	// Collectors are the static clusters that istiod's access logs and tracing refer to, by name.
	Collectors        map[string]*server
	Stats             statsInclusion
	Runtime           map[string]string
	RevocationsFile   string
	WorkloadDiscovery bool
	ShutdownNotice    time.Duration
}

// agentSettings reads the environment that Istio gives pilot-agent in a gateway's or a waypoint's Pod.
func (e *environment) agentSettings(host Host) (settings, Plan) {
	p := e.pod()
	proxy := e.podProxyConfig(p.annotations)
	// istiod gets its content as PROXY_CONFIG, less what may be secret.
	delete(p.annotations, proxyConfigAnnotation)
	for _, patterns := range [][]string{proxy.Stats.InclusionPrefixes, proxy.Stats.InclusionSuffixes, proxy.Stats.InclusionRegexps} {
		for i := range patterns {
			patterns[i] = strings.ReplaceAll(patterns[i], "{pod_ip}", p.IP)
		}
	}
	metadata := e.textMetadata(proxy.Metadata)
	e.passOverAgents(metadata)
	s := settings{
		Workload: p.workload, IPv6: e.boolean("IPV6_ENABLED", true),
		ClusterID: e.first("ISTIO_META_CLUSTER_ID", "CLUSTER_ID").or(cmp.Or(metadata["CLUSTER_ID"], "Kubernetes")),
		Agent: agent{
			Locality: p.locality(), Collectors: e.collectors(proxy), Stats: proxy.Stats, Runtime: proxy.Runtime,
			WorkloadDiscovery: e.boolean("PEER_METADATA_DISCOVERY", host.Role == Waypoint || metadata["ENABLE_HBONE"] == "true"),
			ShutdownNotice:    proxy.TerminationDrain,
		},
	}
	metadata["CLUSTER_ID"], metadata["METADATA_DISCOVERY"] = s.ClusterID.Value, strconv.FormatBool(s.Agent.WorkloadDiscovery)
	if isSocket(credentialSocket) {
		// istiod then sends a cluster for it, and leads sds:// names there.
		metadata["credential"] = "true"
	}
	s.Node = e.podNode(host, p, proxy, metadata)
	s.Ports = e.bind(host, nil, map[string]uint16{
		"admin": proxy.AdminPort, "metrics": proxy.StatusPort,
		"readiness": uint16(e.number("ENVOY_STATUS_PORT", 1, 1<<16-1)), "prometheus": uint16(e.number("ENVOY_PROMETHEUS_PORT", 1, 1<<16-1)),
	}, s.IPv6)
	e.connectAgent(&s, proxy)
	if s.Identity.SDSSocket == "" {
		s.Agent.RevocationsFile = cmp.Or(e.text("CRL_PATH"), secret.IstioCRLFile)
	} else if e.text("CRL_PATH") != "" {
		e.fail("CRL_PATH", "the roots come from an SDS server", "let that send the revocation lists with them")
	}

	plan := Plan{ShutdownGrace: s.Agent.ShutdownNotice + lastRequestsTime, Concurrency: int(proxy.Concurrency)}
	if e.boolean("EXIT_ON_ZERO_ACTIVE_CONNECTIONS", false) {
		s.Agent.ShutdownNotice = 5 * time.Second
		if e.text("MINIMUM_DRAIN_DURATION") != "" {
			s.Agent.ShutdownNotice = e.duration("MINIMUM_DRAIN_DURATION", 0)
		}
		plan.ShutdownGrace = s.Agent.ShutdownNotice + max(proxy.Drain, lastRequestsTime)
	}
	plan.DrainTime = max(proxy.Drain, plan.ShutdownGrace)
	return s, plan
}

// connectAgent settles where istiod and the identity are.
func (e *environment) connectAgent(s *settings, proxy podProxyConfig) {
	address := e.first("XDS_ADDRESS")
	if address.Value == "" {
		address = setting{"PROXY_CONFIG discoveryAddress", cmp.Or(proxy.DiscoveryAddress, "istiod.istio-system.svc:15012")}
	}
	if s.XDS = e.server("XDS", address); !s.XDS.TLS {
		e.note(address.Name, "without TLS the control plane is not verified, and sends no secret")
	}
	name := e.first("ISTIOD_SAN")
	if s.XDS.OtherName.Value == "" {
		s.XDS.OtherName = name
	}
	mounted := e.adoptMountedIdentity()
	caAddress := e.first("CA_ADDRESS", "CA_ADDR")
	if caAddress.Value == "" {
		caAddress = address
	}
	s.Identity = e.identity(s.Workload, caAddress)
	s.Identity.SDSCluster, s.Identity.ExpectedBy = "sds-grpc", "POD_NAMESPACE, SERVICE_ACCOUNT or TRUST_DOMAIN"
	if ca := s.Identity.CA; ca != nil && ca.OtherName.Value == "" && ca.Address() == s.XDS.Address() {
		ca.OtherName = name
	}
	// istiod may not know the CA of what is mounted, and would end the handshake.
	s.Discovery = discovery{ClientCertificate: e.boolean("SENDLING_XDS_CLIENT_CERTIFICATE", !mounted), MaxMessageSize: follow.MaxMessageSize}
	s.Token = e.token(s.Identity, s.XDS)
}

// adoptMountedIdentity prefers, as pilot-agent does, an SDS socket or a certificate that the Pod has
// mounted to Istio's CA. It reports whether it found one.
func (e *environment) adoptMountedIdentity() bool {
	if e.first("SENDLING_SPIFFE_SOCKET", "SENDLING_SDS_SOCKET", "SENDLING_CERT_FILE").Value != "" {
		return false
	}
	if socket := workloadSocketDirectory + cmp.Or(e.text("WORKLOAD_IDENTITY_SOCKET_FILE"), "socket"); isSocket(socket) {
		e.values["SENDLING_SDS_SOCKET"] = socket
		return true
	}
	for _, directory := range []string{"./var/run/secrets/workload-spiffe-credentials/", "./etc/certs/"} {
		if chain, key, roots := directory+"cert-chain.pem", directory+"key.pem", directory+"root-cert.pem"; exists(chain) && exists(key) && exists(roots) {
			e.values["SENDLING_CERT_FILE"], e.values["SENDLING_KEY_FILE"], e.values["SENDLING_ROOTS_FILE"] = chain, key, roots
			return true
		}
	}
	return false
}

func isSocket(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeSocket
}

// passOverAgents deals with pilot-agent's variables, and ztunnel's, that have no counterpart.
func (e *environment) passOverAgents(metadata map[string]string) {
	const keepAgent = "unset it, or run Sendling under pilot-agent"
	e.idle("the key is always ECDSA P-256", "WORKLOAD_RSA_KEY_SIZE", "ECC_CURVE")
	e.idle("the certificate is renewed at half of its life", "SECRET_GRACE_PERIOD_RATIO", "SECRET_GRACE_PERIOD_RATIO_JITTER")
	e.idle("it is for the role ztunnel", "PROXY_MODE", "PROXY_WORKLOAD_INFO", "PACKET_MARK", "LOCAL_XDS", "LOCAL_XDS_PATH", "XDS_ON_DEMAND",
		"CONNECTION_TERMINATION_DEADLINE")
	if e.boolean("PROXY_CONFIG_XDS_AGENT", false) {
		e.note("PROXY_CONFIG_XDS_AGENT", "the mesh's caCertificates are not fetched, so only the roots of our own CA are trusted")
	}
	if on, _ := strconv.ParseBool(metadata["ENABLE_SELF_DISCOVERY"]); on {
		e.fail("ISTIO_META_ENABLE_SELF_DISCOVERY", "there is no local cluster for zone-aware balancing", keepAgent)
	}
	if e.boolean("FILE_MOUNTED_CERTS", false) {
		e.fail("FILE_MOUNTED_CERTS", "it is pilot-agent's own", "unset it, and set SENDLING_CERT_FILE, SENDLING_KEY_FILE and SENDLING_ROOTS_FILE")
	}
	for _, name := range []string{"PROV_CERT", "OUTPUT_CERTS"} {
		if e.text(name) != "" {
			e.fail(name, "certificates are not kept in that form", "unset it; SENDLING_STATE_DIR keeps the identity over a restart")
		}
	}
	for _, name := range []string{"ENVOY_SECURE_METRICS_PORT", "ENVOY_SECURE_MERGED_METRICS_PORT"} {
		if e.number(name, 0, 1<<16-1) != 0 {
			e.fail(name, "metrics are not served over mutual TLS", keepAgent)
		}
	}
	if provider := e.text("CA_PROVIDER"); provider != "" && !strings.EqualFold(provider, "Citadel") {
		e.fail("CA_PROVIDER", "only Istio's own CA API is spoken", keepAgent)
	}
	if metadata["CERT_SIGNER"] != "" {
		e.fail("ISTIO_META_CERT_SIGNER", "a request for a certificate names no signer", keepAgent)
	}
	if e.text("ISTIO_BOOTSTRAP_OVERRIDE") != "" {
		e.fail("ISTIO_BOOTSTRAP_OVERRIDE", "no file is laid over the bootstrap", "edit the output of --print-bootstrap, and run that with sendling -c")
	}
	if e.text("COMPLIANCE_POLICY") != "" {
		e.fail("COMPLIANCE_POLICY", "TLS cannot be restricted to such a policy", "unset it")
	}
}

package secret

import (
	"errors"
	"io/fs"
	"strings"
	"sync"
	"sync/atomic"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/mesh/agentpb"
	"github.com/sendling/sendling/internal/userpath"
	"github.com/sendling/sendling/internal/xds"
)

// The names that Istio's pilot-agent answers.
const (
	agentCertificate, agentRoots    = "default", "ROOTCA"
	agentFilePair, agentFileRoots   = "file-cert:", "file-root:"
	agentSystemRoots, agentFileJoin = agentFileRoots + "system", "~"
)

// IstioCRLFile is where a Pod gets its CA's revocation lists. It is missing until there are some.
const IstioCRLFile = "./var/run/secrets/istio/crl/ca-crl.pem"

// agent answers for an SDS cluster. A control plane chooses the names, and with them files, so
// each name gives a certificate or a CA bundle and nothing else: neither can be put in a message.
type agent struct {
	cluster, crlFile string
	// certificate and roots are nil if the cluster exists, and has the workload's identity.
	certificate, roots Supply
	// sawCRL makes the loss of [IstioCRLFile] a failure, so that its last lists stay in force.
	sawCRL atomic.Bool
}

// ActAsAgent answers the names of cfg's cluster from now on. It must follow the offers of its sources.
func (st *Store) ActAsAgent(s compile.Scope, cfg *agentpb.Agent) {
	if cfg.GetSdsCluster() == "" {
		s.Field("sds_cluster").Fail("it is not set", "name the cluster that the control plane's secrets refer to, such as sds-grpc")
		return
	}
	st.agent = &agent{cluster: cfg.GetSdsCluster(), crlFile: cfg.GetCrlFile()}
	if cfg.GetCertificate() == "" && cfg.GetCaBundle() == "" {
		if cfg.GetCrlFile() != "" {
			s.Field("crl_file").Fail("it goes with ca_bundle, which is not set", "set that, or let the SDS server send the lists")
		}
		return
	}
	supply := func(at compile.Scope, name, field string) Supply {
		from, ok := st.offered(name)
		if !ok || from.supply.Field() != field && from.supply.Field() != "" {
			at.Failf(wrapping(field), "no source of a %s is named %q", field, name)
			return nil
		}
		return from.supply
	}
	st.agent.certificate = supply(s.Field("certificate"), cfg.GetCertificate(), certificateKind{}.Field())
	st.agent.roots = supply(s.Field("ca_bundle"), cfg.GetCaBundle(), trustKind{}.Field())
}

// answers may be called on nil.
func (a *agent) answers(cfg *tlsv3.SdsSecretConfig) bool {
	if a == nil {
		return false
	}
	services := cfg.GetSdsConfig().GetApiConfigSource().GetGrpcServices()
	if len(services) != 1 || services[0].GetEnvoyGrpc().GetClusterName() != a.cluster {
		return false
	}
	return a.certificate != nil && a.roots != nil ||
		strings.HasPrefix(cfg.GetName(), agentFilePair) || strings.HasPrefix(cfg.GetName(), agentFileRoots)
}

// resolve returns the supply behind a name, or else its definition. Both are nil for an unknown one.
func (a *agent) resolve(name string) (Supply, *tlsv3.Secret) {
	trust := func(cfg *tlsv3.CertificateValidationContext) *tlsv3.Secret {
		return &tlsv3.Secret{Name: name, Type: &tlsv3.Secret_ValidationContext{ValidationContext: cfg}}
	}
	switch name {
	case agentCertificate:
		return a.certificate, nil
	case agentRoots:
		return a.roots, nil
	case agentSystemRoots:
		return nil, trust(&tlsv3.CertificateValidationContext{SystemRootCerts: &tlsv3.CertificateValidationContext_SystemRootCerts{}})
	}
	if path, ok := strings.CutPrefix(name, agentFileRoots); ok {
		return nil, trust(&tlsv3.CertificateValidationContext{TrustedCa: fileNamed(path)})
	}
	if paths, ok := strings.CutPrefix(name, agentFilePair); ok {
		chain, key, _ := strings.Cut(paths, agentFileJoin)
		return nil, &tlsv3.Secret{Name: name, Type: &tlsv3.Secret_TlsCertificate{
			TlsCertificate: &tlsv3.TlsCertificate{CertificateChain: fileNamed(chain), PrivateKey: fileNamed(key)},
		}}
	}
	return nil, nil
}

func fileNamed(path string) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: path}}
}

// askAgent treats a file that is missing or unusable as a secret that has not come. One rule's
// mistake then stops its own traffic, and not the update that carries it.
func askAgent[T Value](st *Store, s compile.Scope, k kind[T], cfg *tlsv3.SdsSecretConfig) *Handle[T] {
	name := cfg.GetName()
	if userpath.IsPasted(name) {
		s.Field("name").Fail("it holds a file's content, not its name", "give the path")
		return new(Handle[T])
	}
	supply, fixed := st.agent.resolve(name)
	var gives string
	switch {
	case supply != nil:
		gives = supply.Field()
	case fixed.GetTlsCertificate() != nil:
		gives = certificateKind{}.Field()
	case fixed != nil:
		gives = trustKind{}.Field()
	}
	if gives != k.Field() {
		s.Field("name").Failf("it has the certificates default and file-cert:CHAIN~KEY, and the CA bundles ROOTCA and file-root:PATH; get anything else from another SDS server",
			"cluster %q, which the proxy answers itself, has no %s named %q", st.agent.cluster, k.Noun(), name)
		return &Handle[T]{name: name}
	}
	id := identify(discovered, k, name)
	id.detail = st.agent.cluster
	e := acquire(st, s, k, id, func(e *entry[T]) bool {
		e.stats.Counter("key_rotation_failed")
		if fixed != nil {
			e.answer(fixed)
			return true
		}
		feed := &agentFeed[T]{entry: e, supply: supply}
		e.own.Scope().OnRelease(supply.Watch(feed.update))
		feed.update()
		return true
	})
	e.await(s, compile.Duration(cfg.GetSdsConfig().GetInitialFetchTimeout(), xds.DefaultFetchTimeout))
	return &e.handle
}

// agentFeed copies the workload's certificate or roots to an entry.
type agentFeed[T Value] struct {
	*entry[T]
	supply Supply
	// order keeps an older value from overtaking a newer one.
	order sync.Mutex
}

func (f *agentFeed[T]) update() {
	f.order.Lock()
	defer f.order.Unlock()
	secret, _, err := f.supply.Secret()
	if err != nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.current.retire()
		f.candidate.retire()
		f.current, f.candidate = nil, nil
		f.drop(err.Error())
		f.ready.stall(err.Error())
		return
	}
	secret = proto.CloneOf(secret)
	secret.Name = f.handle.name
	if trust, crl := secret.GetValidationContext(), f.store.agent.crlFile; trust != nil && crl != "" {
		trust.Crl = fileNamed(crl)
	}
	f.answer(secret)
}

// answer makes secret the definition, at once or when its files are usable.
func (e *entry[T]) answer(secret *tlsv3.Secret) {
	files := new(filewatch.Snapshot)
	pair, trust := secret.GetTlsCertificate(), secret.GetValidationContext()
	for _, source := range []*corev3.DataSource{pair.GetCertificateChain(), pair.GetPrivateKey(), trust.GetTrustedCa(), trust.GetCrl()} {
		if path := source.GetFilename(); path != "" {
			// A pipe or a device could hold up all configuration.
			files.AddRegular(path)
		}
	}
	d, a := &definition{secret: secret}, e.try(secret, files)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.candidate.retire()
	e.candidate = nil
	if a.failed() {
		err := e.explain(a)
		e.candidate = d
		e.recordFailure("", err)
		e.ready.stall(err.Error())
		e.log.Warn("cannot use a secret's files; they are tried again", "error", err.Error())
	} else {
		e.adoptAtRunTime(d, a)
	}
	e.follow(d, a)
}

// istioHasNoCRL reports whether secret is a CA bundle of pilot-agent's whose file of revocation lists is
// empty or yet to come, as it is while istiod's CA has none. The file is followed all the same.
func (in *inputs) istioHasNoCRL(secret *tlsv3.Secret) bool {
	path := secret.GetValidationContext().GetCrl().GetFilename()
	isAgents := secret.GetName() == agentRoots || strings.HasPrefix(secret.GetName(), agentFileRoots)
	if !isAgents || path == "" || userpath.IsPasted(path) {
		return false
	}
	data, err := in.files.Read(path)
	if in.agent != nil && path == IstioCRLFile {
		if errors.Is(err, fs.ErrNotExist) {
			return !in.agent.sawCRL.Load()
		}
		if len(data) > 0 {
			in.agent.sawCRL.Store(true)
		}
	}
	return err == nil && len(data) == 0
}

package secret

import (
	"crypto/x509"
	"encoding/json"
	"maps"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/textfile"
)

// addTrustDomains compiles the SPIFFE validator, the only custom one.
func (b *trustBuilder) addTrustDomains(s compile.Scope, packed *anypb.Any) {
	cfg := new(tlsv3.SPIFFECertValidatorConfig)
	if !compile.Unpack(s, packed, cfg) {
		return
	}
	b.TrustDomains = make(map[string]*x509.CertPool)
	var roots map[string][]*x509.Certificate
	if source := cfg.GetTrustBundles(); source != nil {
		// It takes the place of trust_domains, as the proto says.
		roots = b.readBundleMap(s.Field("trust_bundles"), source)
	} else {
		roots = b.readTrustDomains(s.Field("trust_domains"), cfg.GetTrustDomains())
	}
	// Sorted, so that the order in which a server lists them is no change.
	for _, name := range slices.Sorted(maps.Keys(roots)) {
		b.TrustDomains[name] = b.pool(name, roots[name])
	}
}

func (b *trustBuilder) readTrustDomains(s compile.Scope, list []*tlsv3.SPIFFECertValidatorConfig_TrustDomain) map[string][]*x509.Certificate {
	roots := make(map[string][]*x509.Certificate, len(list))
	for i, cfg := range list {
		nameAt, bundleAt := s.Index(i).Field("name"), s.Index(i).Field("trust_bundle")
		certs, crls, ok := b.readBundle(bundleAt, cfg.GetTrustBundle())
		switch {
		case len(crls) > 0:
			bundleAt.Fail("a revocation list in a trust bundle is not supported", "remove it")
		case ok && len(certs) == 0:
			bundleAt.Fail("it holds no certificate", "give the trust domain's CERTIFICATE blocks")
		}
		domain, ok := trustDomain(nameAt, cfg.GetName())
		if !ok {
			continue
		}
		if _, repeated := roots[domain.Name()]; repeated {
			nameAt.Failf("put all of its roots in one trust_bundle", "trust domain %q is listed twice", domain.Name())
		}
		roots[domain.Name()] = certs
	}
	return roots
}

func (b *trustBuilder) readBundleMap(s compile.Scope, source *corev3.DataSource) map[string][]*x509.Certificate {
	const fix = `give a SPIFFE bundle map: {"trust_domains": {"example.org": {"keys": [...]}}}`
	data, ok := b.in.read(s, source)
	if !ok {
		return nil
	}
	var bundleMap struct {
		TrustDomains map[string]json.RawMessage `json:"trust_domains"`
	}
	if json.Unmarshal(textfile.Decode(data), &bundleMap) != nil || len(bundleMap.TrustDomains) == 0 {
		s.Fail("it is not JSON that lists trust domains", fix)
		return nil
	}
	roots := make(map[string][]*x509.Certificate, len(bundleMap.TrustDomains))
	for _, name := range slices.Sorted(maps.Keys(bundleMap.TrustDomains)) {
		domain, ok := trustDomain(s, name)
		if !ok {
			continue
		}
		if bundle, err := spiffebundle.Parse(domain, bundleMap.TrustDomains[name]); err != nil {
			s.Failf(fix, "the bundle of %q is not valid: %v", name, err)
		} else {
			roots[domain.Name()] = bundle.X509Authorities()
		}
	}
	return roots
}

func trustDomain(s compile.Scope, name string) (spiffeid.TrustDomain, bool) {
	domain, err := spiffeid.TrustDomainFromString(name)
	if err != nil {
		s.Failf("write a name such as example.org", "%q is not a trust domain: %v", name, err)
	}
	return domain, err == nil
}
